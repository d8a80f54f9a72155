"""`samples.jsonl`: every answer that a run draws, to be read while it runs."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from luthier.display import shorten
from luthier.runs.events import Position, finite
from luthier.runs.run import Run

LONGEST_SHOWN = 400
Record = Mapping[str, Any]


def path_of(run: Run) -> Path:
    return run.path / "samples.jsonl"


def forget_after(run: Run, position: Position) -> None:
    """Remove the samples of steps that a resumed run is about to take again."""
    if not (run.writes and path_of(run).exists()):
        return
    with path_of(run).open("r+b") as file:
        kept = 0
        with suppress(ValueError, KeyError):
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["overall_step"] > position["overall_step"]:
                    break
                kept += len(line)
        file.truncate(kept)


def _shown(record: Record) -> dict[str, Any]:
    return {"answer": shorten(record["answer"], LONGEST_SHOWN), "reward": record.get("reward")}


def log_samples(run: Run, position: Position, records: Sequence[Record]) -> None:
    """Keep them all, and put one prompt's best and worst answer into the run's events."""
    if not (run.writes and records):
        return
    with path_of(run).open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(finite({**position, **each}), ensure_ascii=False) + "\n" for each in records)
    best = max(records, key=lambda each: each.get("advantage", 0))
    worst = min((each for each in records if each["prompt"] == best["prompt"]), key=lambda x: x.get("advantage", 0))
    prompt = best["prompt"] if isinstance(best["prompt"], str) else best["prompt"][-1]["content"]
    answers = [_shown(best), *([_shown(worst)] if worst.get("advantage") else [])]
    run.emit("sample", **position, prompt=shorten(prompt, LONGEST_SHOWN), answers=answers)
