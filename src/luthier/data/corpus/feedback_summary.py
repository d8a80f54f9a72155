"""What is worth knowing about pairs and thumbs before training on them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from luthier.data.corpus.encoding import Kind
from luthier.data.rows import Tally
from luthier.runs.plans import FeedbackSummary

LOPSIDED = 0.7


def summarize_feedback(index: NDArray[Any], tally: Tally) -> FeedbackSummary:
    """`index` is a store's. What may mislead a run is also put into the tally."""
    second = np.flatnonzero(~index["starts_row"])
    chosen, rejected = index[second - 1], index[second]
    alone = np.delete(index, [*second, *(second - 1)])
    good, bad = (alone["content"][alone["kind"] == kind].tolist() for kind in (Kind.GOOD, Kind.BAD))
    pairs = list(zip(chosen["content"].tolist(), rejected["content"].tolist(), strict=True))
    known, both_ways = set(pairs), set(good) & set(bad)
    summary: FeedbackSummary = {
        "pairs": len(pairs),
        "good": len(good),
        "bad": len(bad),
        "repeated": len(pairs) - len(known) + len(good) - len(set(good)) + len(bad) - len(set(bad)),
        "contradictory": sum(pair[::-1] in known for pair in pairs) + sum(each in both_ways for each in good + bad),
        "chosen_is_longer": None,
    }
    if count := summary["contradictory"]:
        tally.warn(f"{count:,} judgements contradict another: the same answers are also judged the other way round.")
    if pairs:
        longer = float((1 + np.sign(chosen["trained"] - rejected["trained"])).mean() / 2)
        summary["chosen_is_longer"] = longer
        if max(longer, 1 - longer) > LOPSIDED and len(pairs) >= 10:
            word = "longer" if longer > 0.5 else "shorter"
            share = f"{max(longer, 1 - longer):.0%} of the pairs"
            tally.warn(f"The chosen answer is the {word} one in {share}, so the model may learn just to be {word}.")
    elif not (good and bad):
        tally.warn(f"Every answer is marked {'good' if good else 'bad'}, so there is nothing to tell apart.")
    elif max(len(good), len(bad)) > 2 * min(len(good), len(bad)):
        key, ratio = (
            ("bad_weight", len(good) / len(bad)) if len(good) > len(bad) else ("good_weight", len(bad) / len(good))
        )
        tally.warn(
            f"{len(good):,} answers are good and {len(bad):,} bad. To weigh them alike: --set loss.{key}={ratio:.2g}"
        )
    return summary
