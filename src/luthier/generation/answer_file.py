"""`luthier generate`: a model's answers as training data, appended row by row so that it can be resumed."""

import fcntl
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from luthier.data.corpus.prompts import read_prompts
from luthier.data.rows import Tally
from luthier.data.samples import Conversation, answered_row
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.generation.jobs import Job, Sampling
from luthier.generation.prompting import reply_text
from luthier.generation.responder import Responder
from luthier.recipe.schema import Data
from luthier.runs.results import AnswerFile
from luthier.storage import digest


def _row(prompt: Conversation, answer: str, cut_off: bool, key: str) -> dict[str, Any]:
    return {"id": key, **answered_row(prompt, answer), "cut_off": cut_off}


def _already_written(file: IO[bytes], keys: list[str], earlier_keys: list[str], name: str) -> list[bool]:
    """Whether each finished row was cut off. Only a last line that was left unfinished is removed."""
    file.seek(0)
    *lines, unfinished = file.read().split(b"\n")
    try:
        rows = [json.loads(line) for line in lines]
        either = list(zip(keys, earlier_keys, strict=True))
        # The id comes first, which tells a torn line from another file's last line.
        openings = [json.dumps({"id": key}).encode()[:-1] for pair in either[len(rows) : len(rows) + 1] for key in pair]
        is_ours = all(row["id"] in either[at] for at, row in enumerate(rows))
        is_ours &= not unfinished or any(each.startswith(unfinished[: len(each)]) for each in openings)
    except (ValueError, LookupError, TypeError):
        is_ours = False
    if not is_ours:
        cause = "holds something other than these prompts' answers with these settings."
        raise InputError(f"--out {name}", cause, "Pick a new file.")
    file.truncate(file.tell() - len(unfinished))
    return [row["cut_off"] for row in rows]


def write_answers(
    responder: Responder, data: Data, out: Path, sampling: Sampling, batch_size: int, progress: Progress
) -> AnswerFile:
    target, tally, prompting, vocabulary = responder.target, Tally(), responder.prompting, responder.vocabulary
    prompts = read_prompts(data, vocabulary, tally)
    settings = [target.blueprint.fingerprint(), sampling.max_new_tokens, sampling.temperature, sampling.seed]
    # The ids of release 0.2 leave out the conditions.
    earlier_keys = [digest([settings, index, repr(prompt)])[:16] for index, prompt in enumerate(prompts)]
    conditions = target.conditions(data.system)
    keys = [digest([key, conditions])[:16] for key in earlier_keys]

    def job_for(index: int) -> Job:
        tokens = prompting.tokens(prompts[index].turns, vocabulary, prompts[index].tools)
        return responder.free_job(tokens, replace(sampling, seed=[*np.ravel(sampling.seed or 0).tolist(), index]))

    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"--out {out}", "another process is writing it.", "Wait for that one.") from None
        cut_off = _already_written(file, keys, earlier_keys, str(out))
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
                row = _row(
                    prompts[index], reply_text(vocabulary, job.tokens, prompting.stop_tokens), cut_off[-1], keys[index]
                )
                file.write((json.dumps(row, ensure_ascii=False) + "\n").encode())
                file.flush()
                progress(f"Answering: {index + 1:,} of {len(prompts):,}")
            os.fsync(file.fileno())
    warnings = tally.messages()
    if any(cut_off):
        warnings.append(
            f"{sum(cut_off):,} answers reached --max-new-tokens. They are marked cut_off, and are not trained on."
        )
    return {"out": str(out), "rows": len(prompts), "resumed_at": found, "cut_off": sum(cut_off), "warnings": warnings}
