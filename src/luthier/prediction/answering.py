"""From questions to predictions, in order."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from luthier.data.rows import Tally
from luthier.display import counted
from luthier.generation.jobs import Job, Sampling
from luthier.generation.responder import Responder
from luthier.prediction.questions import Question

COLUMNS = ("prediction", "confidence", "problem")


class Prediction(NamedTuple):
    prediction: str
    confidence: float
    problem: str = ""
    is_cut_off: bool = False


def _prediction(job: Job, kind: str) -> Prediction:
    if job.problem:
        return Prediction("", 0.0, job.problem)
    if job.finish == "length" and (kind != "text" or not job.drawn):
        return Prediction("", 0.0, f"the answer did not end within {len(job.drawn):,} tokens")
    # A long text's own probability is next to nothing, so it would only sort the rows by length.
    log_prob = job.log_prob / (len(job.drawn) if kind == "text" else 1)
    return Prediction(job.text.strip(), float(f"{math.exp(log_prob):.4g}"), is_cut_off=job.finish == "length")


def predictions(responder: Responder, questions: Iterable[Question], max_new_tokens: int) -> Iterator[Prediction]:
    """A label is always finished, whatever `max_new_tokens` is."""
    sampling = Sampling(responder.labels.longest if responder.labels else max_new_tokens)

    def job_for(question: Question) -> Job:
        job = responder.job(question.prompt, sampling)
        if question.problem:
            job.fail(question.problem)
        return job

    return (_prediction(job, responder.kind.name) for job in responder.engine.in_order(map(job_for, questions)))


def report_outcome(found: Iterable[Prediction], tally: Tally) -> tuple[int, int]:
    """Warn of the rows that have a problem and of the answers that were cut off, and return how many there are."""
    counts, firsts = Counter[str](), dict[str, str]()
    for number, each in enumerate(found, 1):
        if each.problem or each.is_cut_off:
            counts[kind := "problem" if each.problem else "cut"] += 1
            firsts.setdefault(kind, f"first: row {number:,}" + (f", {each.problem}" if each.problem else ""))
    if counts["problem"]:
        tally.warn(
            f"{counted(counts['problem'], 'row')} could not be answered; see the column problem ({firsts['problem']})."
        )
    if counts["cut"]:
        tally.warn(f"{counted(counts['cut'], 'answer')} reached --max-new-tokens, and ended there ({firsts['cut']}).")
    return counts["problem"], counts["cut"]


def kept_names(columns: Iterable[str]) -> dict[str, str]:
    """The name under which each of the input's columns is kept. One that a new column needs gives way."""
    names = {column: column for column in columns}
    for column in (each for each in COLUMNS if each in names):
        while names[column] in COLUMNS or names[column] in names:
            names[column] = f"input_{names[column]}"
    return names
