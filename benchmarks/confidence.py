"""Whether `predict`'s confidence is worth sorting by: its calibration error, and the accuracy of the surest rows."""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

import luthier

BINS = 15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("data", help="rows that the run was not trained on")
    parser.add_argument("--answer", default="category", help="the column with the true labels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report = luthier.predict(arguments.run, arguments.data, out := Path(folder) / "rows.csv")
        with out.open(newline="", encoding="utf-8") as file:
            rows = sorted(csv.DictReader(file), key=lambda row: -float(row["confidence"]))
    right = np.array([row["prediction"] == row[arguments.answer] for row in rows])
    confidence = np.array([float(row["confidence"]) for row in rows])
    gaps = np.bincount(np.minimum(confidence * BINS, BINS - 1).astype(int), weights=right - confidence)
    half = len(rows) // 2
    print(f"{len(rows):,} rows in {report['seconds']:.0f} s; accuracy {right.mean():.1%}")
    print(f"Mean confidence {confidence.mean():.1%}; calibration error {np.abs(gaps).sum() / len(rows):.1%}")
    print(f"Accuracy of the surest half {right[:half].mean():.1%}, of the other {right[half:].mean():.1%}")


if __name__ == "__main__":
    main()
