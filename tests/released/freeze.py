"""Store what a release writes, so that later releases can be tested against it.

Each release edits this file to cover the formats that it adds, runs it once on its own source, and commits the result:

    PYTHONPATH=$PWD/tests python tests/released/freeze.py 0.3.0
"""

import json
import os
import random
import shutil
import socket
import sys
from pathlib import Path

import surface
import torch
from helpers import write_jsonl
from tiny import TOPICS, make_encoder, make_model
from tiny_vision import coloured_folder, make_seeing_model

import luthier

ORIGIN = Path("/tmp/luthier-release")
"""Runs hold absolute paths. The tests put their own folder in place of this one."""
SHORT = {"steps": 8, "batch_size": 4, "eval_rows": 12, "precision": "fp32"}
ENCODER = SHORT | {"model": "encoder", "set": {"encoder.layers": 1}}
ADAPTER = SHORT | {"model": "base", "rank": 2}
EPISODES = {"objective": "grpo", "tool": "tool.py:add", "reward": "regex:e", "samples": 3, "max_new_tokens": 4}
STOPPED = {
    "labels": ("topics.jsonl", ENCODER | {"eval_rows": None}),  # It is cross-validated.
    "sft": ("topics.jsonl", ADAPTER),
    "pictures": ("colours", ADAPTER | {"model": "seeing"}),
    "episodes": ("topics.jsonl", ADAPTER | EPISODES | {"batch_size": 2, "eval_rows": 4, "lr": 0.01}),
}
"""Each is trained twice: stopped at step 4, and to its end as NAME-unbroken."""
FINISHED = {
    "tags": ("tagged.jsonl", ENCODER),
    "scores": ("scored.jsonl", ENCODER),
    **{f"{name}-unbroken": run for name, run in STOPPED.items()},
}
TOOL = '''def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b
'''


def write_inputs():
    make_model("base", max_position_embeddings=1024)
    make_encoder("encoder", num_hidden_layers=2)
    make_seeing_model("seeing", "idefics3")
    coloured_folder("colours", count=8)
    Path("tool.py").write_text(TOOL)
    choose, words = random.Random(0), {name: text.split() for name, text in TOPICS.items()}
    topics = [choose.choices(list(TOPICS), k=3) for _ in range(48)]
    texts = [" ".join(choose.choice(words[name]) for name in row) + f" {n}" for n, row in enumerate(topics)]
    rows = list(zip(texts, topics, strict=True))
    write_jsonl("topics.jsonl", [{"text": text, "label": row[0]} for text, row in rows])
    write_jsonl("tagged.jsonl", [{"text": text, "tags": sorted(set(row))} for text, row in rows])
    write_jsonl("scored.jsonl", [{"text": text, "score": row.count("bird") + choose.random()} for text, row in rows])


def evaluated(name):
    episodes = {key: EPISODES[key] for key in ("tool", "reward")} if "episodes" in name else {}
    return luthier.evaluate(f"runs/{name}", precision="fp32", **episodes)


def predicted(name):
    """With the calibration that is stored beside the model."""
    out = Path(f"scratch-{name}.jsonl")
    luthier.predict(f"runs/{name}", FINISHED[name][0], out, limit=6, max_new_tokens=8, precision="fp32")
    rows = list(map(json.loads, out.read_text().splitlines()))
    return {key: [row[key] for row in rows] for key in ("prediction", "confidence")}


def write_runs():
    for name, (data, options) in FINISHED.items():
        luthier.train(data, out=f"runs/{name}", **options)
    for name, (data, options) in STOPPED.items():

        def stop(event, out=f"runs/{name}"):
            if event["event"] == "step" and event["step"] == 3:
                luthier.Run(out).stop(wait=False)

        luthier.train(data, out=f"runs/{name}", on_event=stop, **options)
    return {name: {"task": evaluated(name)["task"], "predicted": predicted(name)} for name in FINISHED}


def main(release):
    destination = Path(__file__).parent.absolute() / release
    torch.set_num_threads(1)
    socket.gethostname = lambda: "host"
    os.environ |= {"LUTHIER_CACHE": str(ORIGIN / "cache"), "LUTHIER_DEVICE": "cpu", "LUTHIER_EMBEDDINGS": "off"}
    ORIGIN.mkdir(parents=True)
    os.chdir(ORIGIN)
    write_inputs()
    Path("scores.json").write_text(json.dumps(write_runs(), indent=1) + "\n")
    Path("surface.json").write_text(json.dumps({"declarations": surface.declarations()}, indent=1) + "\n")
    shutil.copytree(ORIGIN, destination, ignore=shutil.ignore_patterns("cache", "scratch*", "__pycache__"))
    shutil.rmtree(ORIGIN)


if __name__ == "__main__":
    main(sys.argv[1])
