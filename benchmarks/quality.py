"""Each task's score and CPU minutes: Luthier's defaults, beside the first release's, TRL and baselines.

A side is a baseline's name; `first`, `now` or a commit, with any flags of `luthier train` after it; or `trl` or
`setfit` and a number of CPU minutes, which are by default those of `now`. SetFit gets the encoder that `now` chose,
and has to be installed first. Commits are run from a copy, so the clone can be edited.
"""

import argparse
import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks import quality_peers
from benchmarks.measuring import Figures, git, install_commit, measure, print_table
from benchmarks.quality_tasks import FOLDS, TASKS, Split, split_of
from benchmarks.workloads import SMALL, write_rows
from luthier.hardware.heap import tuned_environment
from luthier.storage import digest

COMMITS = {"first": "af594e7", "now": "HEAD"}
TRL_LEARNING_RATE = 1e-3
PEERS = ("trl", "setfit")


def _cpu_seconds() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


@dataclass
class Bench:
    task: str
    split: Split
    keep: Path
    seed: int

    def source_of(self, commit: str) -> Path:
        commit = COMMITS.get(commit, commit)
        tree = git("rev-parse", f"{commit}:src").decode().strip()
        if not (folder := self.keep / "sources" / tree).exists():
            staging = folder.with_suffix(f".{os.getpid()}")
            install_commit(commit, staging)
            with suppress(OSError):  # A benchmark that runs beside this one was first.
                staging.rename(folder)
        return folder

    def luthier(self, commit: str, *arguments: str | Path) -> Figures:
        environment = os.environ | {"PYTHONPATH": str(self.source_of(commit))}
        command = [sys.executable, "-m", "luthier", *arguments, "--json"]
        return dict(json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout))

    def score(self, model: Path, folder: Path) -> Figures:
        """Every side is scored by today's `luthier eval`, which does not hold answers to the labels or to JSON."""
        short_answers = [] if self.task.startswith("dolly") else ["--generate", "--max-new-tokens", "64"]
        rows = write_rows(self.split.scored, folder / "scored.jsonl")
        report = self.luthier("now", "eval", model, rows, "--no-base", *short_answers)
        task = report["task"]
        return {
            "metric": task["metric"],
            "score": task["after"],
            "interval": task["interval"],
            "exact": report.get("answer_match"),
            "loss": report["loss"],
            "calibration_error": task.get("calibration_error"),
            "baselines": {each["name"]: each["score"] for each in report["baselines"]},
        }

    def _train_trl(self, rows: Path, out: Path, minutes: float) -> Figures:
        from luthier.hardware.devices import fastest_products, find_device

        precision = fastest_products(find_device("auto"), 576)[0]
        job = {"data": str(rows), "model": SMALL, "precision": precision, "lr": TRL_LEARNING_RATE, "out": str(out)}
        began = _cpu_seconds()
        figures = measure(quality_peers.train_trl, **job, cpu_seconds=60 * minutes)
        return figures | {"cpu_minutes": (_cpu_seconds() - began - figures["uncounted_seconds"]) / 60}

    def _run(self, name: str, flags: list[str], folder: Path) -> Figures:
        began, clock = _cpu_seconds(), time.monotonic()
        if name in quality_peers.BASELINES:
            answers = quality_peers.BASELINES[name](self.split)
            score = fmean(answer == row["answer"] for answer, row in zip(answers, self.split.scored, strict=True))
            return {"metric": "accuracy", "score": score, "cpu_minutes": (_cpu_seconds() - began) / 60}
        if name == "setfit":
            from luthier.hardware.devices import fastest_products, find_device

            job = {"model": self.figures("now")["model"], "precision": fastest_products(find_device("cpu"), 768)[0]}
            (split := folder / "split.json").write_text(json.dumps(self.split))
            return measure(quality_peers.train_setfit, split=str(split), **job, cpu_seconds=60 * float(flags[0]))
        rows, out = write_rows(self.split.trained, folder / "trained.jsonl"), folder / "run"
        if name == "trl":
            return self._train_trl(rows, out, float(flags[0])) | self.score(out, folder)
        result = self.luthier(name, "train", rows, "--out", out, "--seed", str(self.seed), *flags)
        spent = {"cpu_minutes": (_cpu_seconds() - began) / 60, "minutes": (time.monotonic() - clock) / 60}
        return (
            spent | {"steps": result["steps"], "model": result["provenance"]["base"]["name"]} | self.score(out, folder)
        )

    def figures(self, side: str) -> Figures:
        """From the cache, unless the rows, the side's code or its settings are new."""
        name, *flags = shlex.split(side)
        if name in PEERS and not flags:
            flags = [f"{self.figures('now')['cpu_minutes']:.1f}"]
        code = name if name in (*quality_peers.BASELINES, *PEERS) else self.source_of(name).name
        key = digest([self.split, code, flags, self.seed, os.environ.get("OMP_NUM_THREADS")])
        folder = self.keep / f"{self.task}-{key[:12]}"
        if not (kept := folder / "figures.json").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            kept.write_text(json.dumps({"task": self.task, "side": side, **self._run(name, flags, folder)}))
        return dict(json.loads(kept.read_text())) | {"folder": folder}

    def rows_a_second(self, side: str) -> float | None:
        """Of that side's own `luthier predict` on the scored rows, from the command's start to its end."""
        folder, name = self.figures(side)["folder"], side.split()[0]
        if name in (*quality_peers.BASELINES, *PEERS):
            return None
        (out := folder / "predicted.jsonl").unlink(missing_ok=True)
        began = time.monotonic()
        self.luthier(name, "predict", folder / "run", folder / "scored.jsonl", "--out", out)
        return len(self.split.scored) / (time.monotonic() - began)


def _line(task: str, side: str, figures: Figures) -> list[str]:
    def shown(key: str, form: str) -> str:
        return "" if figures.get(key) is None else format(figures[key], form)

    form = ".3f" if figures["metric"] == "spearman" else ".1%"
    score, baselines = f"{shown('score', form)} {figures['metric']}", figures.get("baselines", {})
    return [
        task,
        side,
        score,
        ", ".join(f"{name} {baselines[name]:{form}}" for name in ("linear", "embeddings") if name in baselines),
        shown("calibration_error", ".1%"),
        shown("exact", ".1%"),
        shown("loss", ".3f"),
        shown("steps", ","),
        shown("cpu_minutes", ".1f"),
        shown("minutes", ".1f"),
        shown("rows_a_second", ".1f"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the tasks' files")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--sides", nargs="+", default=[*quality_peers.BASELINES, "first", "now", "trl"])
    parser.add_argument("--fold", type=int, choices=range(FOLDS), help="score this fifth of the training rows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--predict", action="store_true", help="also time luthier predict")
    parser.add_argument("--keep", type=Path, default=Path("runs/quality"), help="the cache")
    arguments = parser.parse_args()
    os.environ.update(tuned_environment())  # Every side has the same allocator.
    keep = arguments.keep.absolute()
    benches = (
        Bench(task, split_of(task, arguments.data, arguments.fold), keep, arguments.seed) for task in arguments.tasks
    )

    def figures(bench: Bench, side: str) -> Figures:
        return bench.figures(side) | {"rows_a_second": bench.rows_a_second(side) if arguments.predict else None}

    lines = (
        _line(bench.task, side, figures(bench, side))
        for bench in benches
        for side in arguments.sides
        if side.split()[0] not in (*quality_peers.BASELINES, "setfit") or bench.task.startswith("banking77")
    )
    scores = ["Score", "Its verdict's baselines", "Calibration error", "Exactly right", "Loss"]
    print_table(["Task", "Side", *scores, "Steps", "CPU minutes", "Minutes", "Rows a second"], lines)


if __name__ == "__main__":
    main()
