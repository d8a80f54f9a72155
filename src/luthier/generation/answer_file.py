"""`luthier generate`: a model's answers as training data, appended row by row so that it can be resumed."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from luthier.data.corpus.preparing import read_prompts
from luthier.data.rows import Tally
from luthier.data.samples import answered_row
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.generation.jobs import Job, Sampling
from luthier.generation.prompting import reply_text
from luthier.generation.responder import Responder
from luthier.recipe.schema import Data
from luthier.runs.results import AnswerFile
from luthier.storage import Journal, digest, open_journal


def _already_written(journal: Journal, ids: Sequence[tuple[str, str]], name: str) -> list[bool]:
    """Whether each finished row was cut off. Only a last line that was left unfinished is removed."""
    lines, rows = list(journal.lines()), list(journal.records())
    # The id comes first, which tells a torn line from another file's last line.
    openings = [json.dumps({"id": each}).encode()[:-1] for pair in ids[len(rows) : len(rows) + 1] for each in pair]
    rest = b"".join(lines[len(rows) :])
    is_torn = b"\n" not in rest and any(each.startswith(rest[: len(each)]) for each in openings)
    are_ours = len(rows) <= len(ids) and all(
        isinstance(x, dict) and x.get("id") in pair for x, pair in zip(rows, ids, strict=False)
    )
    if not are_ours or (rest and not is_torn):
        cause = "holds something other than these prompts' answers with these settings."
        raise InputError(f"--out {name}", cause, "Pick a new file.")
    journal.keep_first(len(rows))
    return [row["cut_off"] for row in rows]


def write_answers(
    responder: Responder, data: Data, out: Path, sampling: Sampling, batch_size: int, progress: Progress
) -> AnswerFile:
    target, tally, prompting, vocabulary = responder.target, Tally(), responder.prompting, responder.vocabulary
    prompts = read_prompts(data, vocabulary, tally)
    settings = [target.model_spec.fingerprint(), sampling.max_new_tokens, sampling.temperature, sampling.seed]
    conditions, plain_ids = (
        target.conditions(data.system),
        (digest([settings, *x])[:16] for x in enumerate(map(repr, prompts))),
    )
    ids = [(digest([each, conditions])[:16], each) for each in plain_ids]  # A file of 0.2 has the second.

    def job_for(index: int) -> Job:
        tokens = prompting.tokens(prompts[index].turns, vocabulary, prompts[index].tools)
        return responder.free_job(tokens, replace(sampling, seed=[*np.ravel(sampling.seed or 0).tolist(), index]))

    with open_journal(out, f"--out {out}") as journal:
        cut_off = _already_written(journal, ids, str(out))
        found = len(cut_off)
        if found < len(prompts):
            engine = responder.engine
            engine.batch.most_rows = batch_size
            for index, job in enumerate(engine.in_order(map(job_for, range(found, len(prompts)))), found):
                if job.problem:
                    raise RunError(
                        f"Prompt {index + 1:,} cannot be answered: {job.problem}. The earlier ones are kept."
                    )
                cut_off.append(job.finish != "stop")
                row = answered_row(prompts[index], reply_text(vocabulary, job.tokens, prompting.stop_tokens))
                journal.append({"id": ids[index][0], **row, "cut_off": cut_off[-1]})
                progress(f"Answering: {index + 1:,} of {len(prompts):,}")
    warnings = tally.messages()
    if any(cut_off):
        warnings.append(
            f"{sum(cut_off):,} answers reached --max-new-tokens. They are marked cut_off, and are not trained on."
        )
    return {"out": str(out), "rows": len(prompts), "resumed_at": found, "cut_off": sum(cut_off), "warnings": warnings}
