"""The verb `synthesize`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from luthier.api import PathLike, libraries, progress_of
from luthier.api.checks import require_model
from luthier.errors import InputError, explaining_os_errors, require_at_least
from luthier.recipe.loading import Overrides, load_recipe
from luthier.runs.run import Listener

MOST_QUESTIONS = 20


def _require_own_file(out: Path) -> None:
    if out.suffix.lower() != ".jsonl" or out.is_dir():
        raise InputError(f"--out {out}", "should be a file whose name ends in .jsonl.")
    if out.exists():
        with out.open("rb") as file:
            if b'"origin": "model-written"' not in file.readline(100_000):
                raise InputError(f"--out {out}", "exists already, and is never overwritten.", "Pick a new name.")


@explaining_os_errors()
def synthesize(
    documents: PathLike | Sequence[PathLike],
    teacher: PathLike,
    out: PathLike,
    *,
    questions: int = 3,
    about: str | None = None,
    limit: int | None = None,
    precision: str | None = None,
    set: Overrides = (),
    on_event: Listener | None = None,
) -> dict[str, Any]:
    """Write questions and answers about documents to `out`, ready for `train`. Called again, it goes on."""
    from luthier.data.rows import Tally
    from luthier.synthesis.passages import find_documents, read_passages

    require_at_least(1, questions=questions, limit=1 if limit is None else limit)
    if questions > MOST_QUESTIONS:
        raise InputError(f"--questions {questions}", f"is over the limit of {MOST_QUESTIONS} for a passage.")
    recipe = load_recipe(None, {"teacher": os.fspath(teacher), "precision": precision}, set)
    assert recipe.teacher is not None
    usable = {"teacher": {"name", "revision", "quantization", "trust_remote_code"}, "data": {"encoding"}}
    usable["sampling"] = {"max_new_tokens"}
    usable["runtime"] = {"device", "precision", "fast_path"}
    if recipe.model_dump(exclude_unset=True) != recipe.model_dump(exclude_unset=True, include=usable):
        names = ", ".join(f"{section}.{key}" for section, keys in usable.items() for key in sorted(keys))
        raise InputError("--set", f"synthesize takes only {names}.", "Leave the others out.")
    if not recipe.teacher.is_remote:
        require_model(recipe.teacher.name, "--teacher")
    _require_own_file(path := Path(out).expanduser())
    names_given = [os.fspath(x) for x in ([documents] if isinstance(documents, str | os.PathLike) else documents)]
    tally, progress = Tally(), progress_of(on_event)
    passages = read_passages(find_documents(names_given, tally), recipe.data.encoding, tally, progress)
    if not passages:
        raise InputError(", ".join(names_given), " ".join(["there is no passage to ask about.", *tally.messages()]))
    if limit and limit < len(passages):
        tally.warn(f"--limit takes the first {limit:,} of {len(passages):,} passages.")
    with libraries():
        from luthier.generation.teaching import Writer
        from luthier.synthesis import synthesizing

        most_tokens = recipe.sampling.max_new_tokens if recipe.sampling.model_fields_set else None
        writer, wanted = Writer(recipe.teacher, recipe.runtime), synthesizing.Wanted(questions, about, most_tokens)
        return dict(synthesizing.synthesize(passages[:limit], writer, wanted, path, tally, progress))
