"""A teacher's written answers. Each is cached as it comes, and never asked for twice."""

import threading
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from luthier.display import Progress
from luthier.generation.completer import TEACHER_KEY, WantedAnswer, open_completer
from luthier.generation.remote import Written
from luthier.recipe.schema import Runtime, Teacher
from luthier.storage import Journal, cache_folder, digest, open_journal, writing_to_cache

VERSION = 1


def _cached(folder: Path, most_tokens: int) -> dict[str, Written]:
    """The answers that this limit would have given too."""
    known: dict[str, Written] = {}
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb") as file, suppress(ValueError, TypeError):
            for key, limit, text, ended in Journal(file).records():
                fits = limit == most_tokens or (ended and min(limit, len(text.encode(errors="replace"))) < most_tokens)
                if text and fits:
                    known.setdefault(key, Written(text, ended))
    return known


class CachedTeacher:
    def __init__(self, settings: Teacher, runtime: Runtime) -> None:
        self.completer = open_completer(settings, TEACHER_KEY, f"--teacher {settings.name}", runtime)
        self.reused, self.folder = 0, Path()

    def answers(self, wanted: Sequence[WantedAnswer], progress: Progress) -> list[Written]:
        """They all have one limit and one set of labels."""
        limit, held_to = wanted[0].most_tokens, wanted[0].labels if self.completer.target else None
        self.folder = cache_folder("answers") / f"v{VERSION}-{digest([self.completer.identity, held_to])}"
        known, keys = _cached(self.folder, limit), [digest(each.body) for each in wanted]
        lacking = {key: each for key, each in zip(keys, wanted, strict=True) if key not in known}
        self.reused, lock, found = sum(key not in lacking for key in keys), threading.Lock(), len(known)

        def keep(key: str, written: Written) -> None:
            with lock, writing_to_cache():
                known[key] = written
                if not written.problem:
                    journal.append([key, limit, written.text, written.ended])
                progress(f"Asking the teacher: {len(known) - found:,} of {len(lacking):,}")

        if lacking:
            progress("Asking the teacher")
            with ExitStack() as stack:
                with writing_to_cache():  # Every process has a journal of its own.
                    journal = stack.enter_context(open_journal(self.folder / f"{uuid.uuid4().hex}.jsonl", "The cache"))
                self.completer.complete(lacking, keep, has_answered=self.reused > 0)
        return [known[key] for key in keys]

    def notices(self) -> list[str]:
        """Nothing shows that the model behind an address has changed."""
        if self.completer.target or not self.reused:
            return []
        return [f"{self.reused:,} of the teacher's answers were cached. To ask for them anew, remove {self.folder}."]
