"""Store what a release writes, so that later releases can be tested against it.

Run it with the release's own source first on the path, and never again for that release:

    git archive af594e7 src | tar -x -C RELEASE
    PYTHONPATH=RELEASE/src:$PWD/tests python tests/released/freeze.py af594e7
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import surface
import torch
from tiny import make_model

import luthier

ORIGIN = Path("/tmp/luthier-release")
"""Runs hold absolute paths. The tests put their own folder in place of this one."""
COLOURS = ("red", "blue", "green")
SHORT = {"model": "base", "steps": 4, "batch_size": 4, "lr": 0.01, "rank": 2, "eval_rows": 8}
RUNS = {
    "lora": {"model": "base"},  # Every other setting is a default.
    "qlora": SHORT | {"method": "qlora"},
    "full": SHORT | {"method": "full", "lr": 0.001},
    "continued": SHORT | {"model": None, "start_from": "runs/full"},
    "tokens": SHORT | {"set": {"model.add_tokens": ["redred", "blueblue"]}},
    "staged": SHORT | {"save_every": 2, "set": {"stages": [{"method": "full", "optimizer": {"lr": 0.001}}, {}]}},
    "distilled": SHORT | {"teacher": "teacher", "set": {"teacher.cache_top_k": 8}},
}
STOPPED = {
    "stopped": ("stories.json", SHORT | {"steps": 14}),
    "streamed": ("rows.csv", SHORT | {"steps": 14, "stream": True}),
    "misread": ("prices.jsonl", SHORT | {"steps": 14}),
}
"""Each is trained twice: stopped at step 6, and to its end as NAME-unbroken."""
FINISHED = [*RUNS, *(f"{name}-unbroken" for name in STOPPED)]


def write_inputs():
    make_model("base")
    make_model("teacher", seed=1)
    lines = [f"what is {n}{' and' * (n % 5)},{COLOURS[n % 3] * (1 + n % 2)}" for n in range(40)]
    Path("rows.csv").write_text("\n".join(["prompt,answer", *lines]) + "\n")
    # This release leaves the column `Setting` out, and so must every repetition of its recipe.
    rows = [{"Setting": f"A shop has {n} violins to sell.", "Question": f"{n}?", "Answer": n} for n in range(40)]
    Path("stories.json").write_text(json.dumps(rows))
    # This release trains 4.50 as 4.5. Later ones do not, except in a run that began so.
    Path("prices.jsonl").write_text("".join(f'{{"prompt": "{n}", "answer": {{"price": {n}.50}}}}\n' for n in range(40)))


def stopping(out):
    def listener(event):
        if event["event"] == "step" and event["step"] == 5:
            luthier.Run(out).stop(wait=False)

    return listener


def write_runs():
    for name, options in RUNS.items():
        luthier.train("rows.csv", out=f"runs/{name}", **options)
    for name, (data, options) in STOPPED.items():
        luthier.train(data, out=f"runs/{name}-unbroken", **options)
        luthier.train(data, out=f"runs/{name}", on_event=stopping(f"runs/{name}"), **options)
    return {name: luthier.evaluate(f"runs/{name}") for name in FINISHED}


def main(release):
    destination = Path(__file__).parent.absolute() / release
    torch.set_num_threads(1)
    socket.gethostname = lambda: "host"
    os.environ |= {"LUTHIER_CACHE": str(ORIGIN / "cache"), "LUTHIER_DEVICE": "cpu"}
    (ORIGIN / "scratch").mkdir(parents=True)
    os.chdir(ORIGIN)
    write_inputs()
    Path("scores.json").write_text(json.dumps(write_runs(), indent=1) + "\n")
    destination.mkdir()
    for name in ("cache/teachers", "cache/examples"):
        shutil.copytree(name, destination / name)
    os.chdir("scratch")
    described = {"declarations": surface.declarations(), "behaviour": surface.behaviour(ORIGIN)}
    described["routes"] = surface.routes(Path.cwd())
    (ORIGIN / "surface.json").write_text(json.dumps(described, indent=1) + "\n")
    os.chdir(destination)
    shutil.copytree(ORIGIN, destination, ignore=shutil.ignore_patterns("cache", "scratch"), dirs_exist_ok=True)
    shutil.rmtree(ORIGIN)


if __name__ == "__main__":
    main(sys.argv[1])
