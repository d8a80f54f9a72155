"""Held-out preference accuracy of the four objectives and of TRL's DPO, on the same pairs."""

import argparse
import json
import random
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import Figures, measure, print_table
from benchmarks.preferences import PAIRS_A_STEP, fastest_precision, pair_rows, trl_dpo
from benchmarks.workloads import SMALL, Row, write_rows

SIDES = ("dpo", "kto", "orpo", "simpo", "trl")


def split_by_prompt(rows: list[Row], trained: int, scored: int) -> tuple[list[Row], list[Row]]:
    prompts = sorted({json.dumps(row["prompt"]) for row in rows})
    held = set(random.Random(0).sample(prompts, len(prompts) // 3))
    sides = [[row for row in rows if (json.dumps(row["prompt"]) in held) == is_held] for is_held in (False, True)]
    return sides[0][:trained], sides[1][:scored]


def train_luthier(data: str, objective: str, precision: str, out: str) -> Figures:
    import luthier

    options = {"batch_size": PAIRS_A_STEP, "epochs": 1, "eval_rows": 0, "precision": precision}
    luthier.train(data, model=SMALL, objective=objective, out=out, **options)
    return {}


def log_probs(model: str, data: str) -> Figures:
    """Of each pair's chosen answer, then its rejected one."""
    from luthier.evaluation.evaluating import rows_for
    from luthier.generation.target import Target
    from luthier.model.packed_step import packer_for
    from luthier.model.scoring import score_tokens
    from luthier.recipe.schema import BaseModelSpec, Data

    target = Target(BaseModelSpec(name=model))
    groups = rows_for(target, Data(sources=data), "thumbs", lambda _: None).groups
    target.speed_up(4096, with_base=False)
    scores = score_tokens(target.model, packer_for(target.model), groups)
    return {"sums": scores.log_probs.tolist(), "lengths": scores.sums["weight"].tolist()}


def _wins(rewards: np.ndarray) -> str:
    return f"{(np.sign(rewards[::2] - rewards[1::2]).mean() + 1) / 2:.1%}"


def _line(name: str, own: Figures, start: Figures, minutes: str) -> list[str]:
    sums, lengths = np.array(own["sums"]), np.array(own["lengths"])
    probability = f"{np.exp(sums[::2].sum() / lengths[::2].sum()):.1%}"
    return [name, _wins(sums - start["sums"]), _wins(sums / lengths), probability, minutes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, required=True, help="PandaLM's: instruction, input, chosen, rejected")
    parser.add_argument("--trained", type=int, default=240)
    parser.add_argument("--scored", type=int, default=200)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--keep", type=Path, default=Path("runs/preference-quality"), help="a new folder")
    arguments = parser.parse_args()
    arguments.keep.mkdir(parents=True)
    parts = split_by_prompt(pair_rows(arguments.pairs, []), arguments.trained, arguments.scored)
    trained, scored = (str(write_rows(rows, arguments.keep / f"{at}.jsonl")) for at, rows in enumerate(parts))
    precision, start = measure(fastest_precision)["precision"], measure(log_probs, model=SMALL, data=scored)

    def side(name: str) -> list[str]:
        job, began = {"data": trained, "precision": precision, "out": str(arguments.keep / name)}, time.monotonic()
        if name == "trl":
            measure(trl_dpo, **job, micro_batch=1)
        else:
            measure(train_luthier, **job, objective=name)
        minutes = f"{(time.monotonic() - began) / 60:.1f}"
        return _line(name, measure(log_probs, model=job["out"], data=scored), start, minutes)

    print(f"The longer answer is the chosen one in {_wins(np.array(start['lengths']))}.")
    lines = (_line("start", start, start, "") if name is None else side(name) for name in (None, *arguments.sides))
    print_table(["Side", "Chosen gained more", "Chosen is likelier", "Its probability", "Minutes"], lines)


if __name__ == "__main__":
    main()
