"""How many of the rows that a run lists as probably mislabelled are so, after some labels are changed at random."""

import argparse
import csv
import random
from pathlib import Path

from luthier.evaluation.records import MOST_LISTED
from luthier.tasks.linear import TextFeatures
from luthier.tasks.task import TrainingRow

CHANGED_SHARE = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a CSV file with the columns text and category")
    with parser.parse_args().data.open(newline="", encoding="utf-8") as file:
        rows = [TrainingRow(row["text"], row["category"]) for row in csv.DictReader(file)]
    choose, labels = random.Random(0), sorted({row.answer for row in rows})
    changed = set()
    for at in choose.sample(range(len(rows)), round(CHANGED_SHARE * len(rows))):
        rows[at] = rows[at]._replace(answer=choose.choice([each for each in labels if each != rows[at].answer]))
        changed.add(at)
    listed = TextFeatures([row.message for row in rows], [""]).doubts([row.answer for row in rows])[:MOST_LISTED]
    found = sum(doubt.row in changed for doubt in listed)
    print(
        f"{len(changed):,} of {len(rows):,} labels were changed. Of the {len(listed)} listed rows, {found} are those."
    )


if __name__ == "__main__":
    main()
