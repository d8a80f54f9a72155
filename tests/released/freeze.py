"""Store what a release writes, so that later releases can be tested against it.

Each release edits this file to cover the formats that it adds, runs it once on its own source, and commits the result:

    git archive 1f5a75e src | tar -x -C RELEASE
    PYTHONPATH=RELEASE/src:$PWD/tests python tests/released/freeze.py 1f5a75e
"""

import json
import os
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import surface
import torch
from helpers import COLOURS, write_jsonl
from stand_in_teacher import stand_in_teacher
from tiny import make_model

import luthier

ORIGIN = Path("/tmp/luthier-release")
"""Runs hold absolute paths. The tests put their own folder in place of this one."""
SYSTEM = "Colour: red"
SHORT = {"model": "base", "steps": 14, "batch_size": 4, "rank": 2, "eval_rows": 8}
GRPO = {"objective": "grpo", "reward": "regex:e", "samples": 4, "max_new_tokens": 4, "batch_size": 2, "lr": 0.01}
STOPPED = {
    "sft": ("rows.csv", SHORT | {"system": SYSTEM}),  # It ends in its second epoch, which has prompt noise.
    "dpo": ("pairs.jsonl", SHORT | {"objective": "dpo", "lr": 0.01}),
    "grpo": ("rows.csv", SHORT | GRPO),
}
"""Each is trained twice: stopped at step 6, and to its end as NAME-unbroken."""
TOOL = {"name": "sky", "description": "the sky", "parameters": {"type": "object", "properties": {}}}


def write_inputs():
    make_model("base")
    lines = [f"what is {n}{' and' * (n % 5)},{COLOURS[n % 3]}" for n in range(40)]
    Path("rows.csv").write_text("\n".join(["prompt,answer", *lines]) + "\n")
    Path("prompts.txt").write_text("".join(f"what is {n}\n" for n in range(100, 300)))
    write_jsonl("pairs.jsonl", [{"prompt": f"{n} is", "chosen": "red", "rejected": "no sea"} for n in range(40)])
    call = {"role": "assistant", "tool_calls": [{"name": "sky", "arguments": {}}]}
    write_jsonl(
        "tools.jsonl", [{"tools": [TOOL], "messages": [{"role": "user", "content": f"{n}"}, call]} for n in range(20)]
    )
    # This release drops the rows of class 0, as if they were marked as bad.
    rows = [{"text": f"{n} is", "label": int(n % 4 > 0), "label_text": COLOURS[n % 4 > 0]} for n in range(60)]
    write_jsonl("classes.jsonl", rows)


def stopping(out, name="step", **fields):
    def listener(event):
        if event["event"] == name and fields.items() <= event.items():
            luthier.Run(out).stop(wait=False)

    return listener


def write_runs():
    luthier.train("rows.csv", model="base", rank=2, eval_rows=12, out="runs/labels")
    luthier.train("tools.jsonl", system=SYSTEM, out="runs/tools", **SHORT | {"steps": 4, "eval_rows": 4})
    for name, (data, options) in STOPPED.items():
        luthier.train(data, out=f"runs/{name}-unbroken", **options)
        luthier.train(data, out=f"runs/{name}", on_event=stopping(f"runs/{name}", step=5), **options)
    luthier.train("classes.jsonl", out="runs/misread", on_event=stopping("runs/misread", step=5), **SHORT)
    searching = {"model": "base", "rank": 2, "eval_rows": 8, "minutes": 0.3}
    luthier.tune("rows.csv", out="runs/tuned", **searching)
    luthier.tune("rows.csv", out="runs/tuning", on_event=stopping("runs/tuning", "trial", number=2), **searching)
    finished = ["labels", "tools", "tuned", *(f"{name}-unbroken" for name in STOPPED)]
    return {name: luthier.evaluate(f"runs/{name}") for name in finished}


def write_answers():
    """A whole prediction and an unfinished one, an unfinished `generate`, and a teacher's paid-for answers."""
    from luthier.prediction.journal import Journal

    luthier.predict("runs/sft-unbroken", "prompts.txt", "predicted.csv")
    append = Journal.append

    def append_until_interrupted(journal, prediction):
        if journal.count == 120:
            raise KeyboardInterrupt
        append(journal, prediction)

    with mock.patch.object(Journal, "append", append_until_interrupted), suppress(KeyboardInterrupt):
        luthier.predict("runs/sft-unbroken", "prompts.txt", "resumed.csv")
    luthier.generate("runs/labels", "prompts.txt", "generated.jsonl", limit=10, max_new_tokens=4)
    with stand_in_teacher(lambda messages: COLOURS[len(messages[-1]["content"]) % 3]) as server:
        luthier.train("rows.csv", teacher=server.name, unlabelled="prompts.txt", out="runs/taught", **SHORT)


def main(release):
    destination = Path(__file__).parent.absolute() / release
    torch.set_num_threads(1)
    socket.gethostname = lambda: "host"
    os.environ |= {"LUTHIER_CACHE": str(ORIGIN / "cache"), "LUTHIER_DEVICE": "cpu"}
    (ORIGIN / "scratch").mkdir(parents=True)
    os.chdir(ORIGIN)
    write_inputs()
    Path("scores.json").write_text(json.dumps(write_runs(), indent=1) + "\n")
    write_answers()
    destination.mkdir()
    shutil.copytree("cache/answers", destination / "cache/answers")
    os.chdir("scratch")
    described = {"declarations": surface.declarations(), "behaviour": surface.later_behaviour(ORIGIN)}
    (ORIGIN / "surface.json").write_text(json.dumps(described, indent=1) + "\n")
    os.chdir(destination)
    shutil.copytree(ORIGIN, destination, ignore=shutil.ignore_patterns("cache", "scratch"), dirs_exist_ok=True)
    shutil.rmtree(ORIGIN)


if __name__ == "__main__":
    main(sys.argv[1])
