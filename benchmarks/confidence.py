"""Whether `predict`'s confidence can be acted on, also for text of a kind that the model has never seen.

It trains on banking77 without ten of its labels, and then answers rows of all 77 and a few texts about other things.
"""

import argparse
import random
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import luthier
from benchmarks.measuring import print_table
from benchmarks.quality_tasks import FOLDS, split_of
from benchmarks.workloads import write_rows
from luthier.tasks.confidence import calibration_error

LEFT_OUT = 10
STRANGE = (
    *("asdf qwer", "12345", "Wo ist meine Karte?", "What will the weather be tomorrow?", "Play some jazz."),
    *("The mitochondria is the powerhouse of the cell.", "How long should I boil an egg?", "Thanks, bye!"),
)
"""They are model-written."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with banking77's files")
    parser.add_argument("--run", type=Path, default=Path("runs/confidence"), help="it is trained unless it is there")
    parser.add_argument("--fold", type=int, choices=range(FOLDS), help="score this fifth of the training rows")
    parser.add_argument("--flags", default="", help="for luthier train")
    arguments = parser.parse_args()
    trained, scored = split_of("banking77", arguments.data, arguments.fold)
    unseen = set(random.Random(0).sample(sorted({row["answer"] for row in trained}), LEFT_OUT))
    if not arguments.run.exists():
        arguments.run.parent.mkdir(parents=True, exist_ok=True)
        rows = write_rows([row for row in trained if row["answer"] not in unseen], arguments.run.with_suffix(".jsonl"))
        command = ["train", str(rows), "--out", str(arguments.run), *shlex.split(arguments.flags)]
        subprocess.run([sys.executable, "-m", "luthier", *command], check=True)
    with warnings.catch_warnings(action="ignore"):
        model = luthier.load(arguments.run)
        answers, strange = model.predict(scored), [row["confidence"] for row in model.predict(list(STRANGE))]
    confidence = np.array([row["confidence"] for row in answers])
    right = np.array([row["prediction"] == row["answer"] for row in answers])
    known = np.array([row["answer"] not in unseen for row in answers])
    lines = [
        ["Accuracy on known labels", f"{right[known].mean():.1%}"],
        ["Calibration error on them", f"{calibration_error(confidence[known], right[known]):.1%}"],
        [
            "Median confidence, known and unseen",
            f"{np.median(confidence[known]):.2f}, {np.median(confidence[~known]):.2f}",
        ],
        ["AUROC of known against unseen", f"{roc_auc_score(known, confidence):.3f}"],
        ["Confidence for strange texts", ", ".join(f"{each:.2f}" for each in strange)],
    ]
    for found in luthier.Run(arguments.run).result["task"]["acceptable"]:
        if found["threshold"] is not None:
            kept = confidence >= found["threshold"]
            shares = f"{kept[known].mean():.0%} of known, at {right[kept & known].mean():.1%}"
            shares += f"; {kept[~known].mean():.0%} of unseen"
            lines.append([f"Accepted at the verdict's threshold for {found['accuracy']:.0%}", shares])
    print_table(["Figure", "Value"], lines)


if __name__ == "__main__":
    main()
