"""All that Luthier remembers of its earlier releases. Each function brings something stored up to date as it is opened.

They work on plain JSON and arrays, so that this module sits below every room that opens a file.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from luthier.storage import digest, read_json, text_key

Json = dict[str, Any]

# Recipes. One that a run stored holds its values, but one that was written by hand may only name its edition.

_UNTIL_0_2 = {"data.row_weights": False, "data.detection": "values", "training.replay": 0.0}
EDITION_SETTINGS: dict[int, Json] = {1: {**_UNTIL_0_2, "data.detection": "names"}, 2: _UNTIL_0_2, 3: {}}
"""By edition, each default that differs from today's schema."""


def earlier_settings(settings: Json) -> Json:
    """By dotted key, the values that a recipe of an earlier edition means by leaving them out."""
    edition = settings.get("defaults")
    earlier = EDITION_SETTINGS.get(edition, {}) if isinstance(edition, int) else {}
    stages = settings["stages"] if isinstance(settings.get("stages"), list) else []
    teachers = [each.get("teacher") for each in (settings, *stages) if isinstance(each, dict)]
    writes = any(isinstance(x, dict) and x.get(key) for x in teachers for key in ("on_policy", "unlabelled", "answers"))
    if edition == 1 and teachers[0] and not writes:
        return earlier | {"teacher.alpha": 0.5, "teacher.temperature": 2.0, "teacher.divergence": "forward"}
    return earlier


def earlier_task_defaults(edition: int, kind: str) -> Json:
    """How that edition's rules for a kind of answer differ from today's."""
    if edition == 1:
        plain = {"wanted_steps": 150, "most_epochs": 5, "epochs_given_time": 2, "lora_plus": 1.0, "lr_share": 1.0}
        return plain | {"teacher_temperature": 2.0}
    return {"prompt_noise": 0.15} if (edition, kind) == (2, "labels") else {}


def setting_key(stored: str) -> str:
    """A key of a run's identity under today's name."""
    return {"the sources' weights": "data.sources.weight"}.get(stored, stored)


def defaults_to_int8(edition: int) -> bool:
    """Until 0.2, `precision: auto` meant floats."""
    return edition >= 3


def defaults_to_encoders(edition: int) -> bool:
    """Until 0.2, a recipe that named no model meant the default language model."""
    return edition >= 3


def inherits_columns(edition: int) -> bool:
    """Until 0.2, a run that started from another found its columns anew."""
    return edition >= 3


# The hold-out. Until 0.2 it was a seeded draw, which a stopped run and a stored recipe need in order to train alike.


def draws_hold_out(edition: int) -> bool:
    return edition < 3


def drawn_row_count(index: Any, size: float, limit: int | None = None) -> int:
    rows, tokens = int(index["starts_row"].sum()), int(index["length"].sum())
    wanted = int(size) if size >= 1 else math.ceil(size * (limit or rows))
    return wanted or min(100, rows // 10, max(8, 16_000 * rows // max(tokens, 1)))


def drawn_hold_out(index: Any, size: float, seed: int, is_feedback: bool) -> Any:
    """Whether each example of a store's index is held out."""
    import numpy as np

    def draw(keys: Any, left: int) -> Any:
        _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
        taken = np.zeros(len(sizes), bool)
        for group in np.random.default_rng([seed, 0]).permutation(len(sizes)):
            taken[group] = sizes[group] <= left
            left -= sizes[group] * taken[group]
            if not left:
                break
        return taken[groups]

    rows, last_of_row = np.cumsum(index["starts_row"]) - 1, index[np.append(index["starts_row"][1:], True)]
    chosen = draw(last_of_row["prompt"], wanted := drawn_row_count(index, size))
    if is_feedback:
        sizes = np.unique(last_of_row["prompt"], return_counts=True)[1]
        is_too_few = wanted and not chosen.any() and len(sizes) > 1
        return (draw(last_of_row["prompt"], sizes.min()) if is_too_few else chosen)[rows]
    held = (draw(last_of_row["content"], wanted) if 2 * chosen.sum() < wanted else chosen)[rows]
    return held & ~np.isin(index["content"], index["content"][~held])


# Digests by which unfinished work is known again.

SINCE_0_2 = {"delimiter", "quote", "winners", "row_weights", "task"}
"""Settings of the data that those digests leave out."""
NOT_IN_STREAM_DIGEST = {"detection", "row_weights"}


def prediction_settings(data: Json) -> Json:
    detection = {"full": "values"}.get(data["detection"], data["detection"])
    return {key: value for key, value in data.items() if key not in SINCE_0_2} | {"detection": detection}


def first_tokens(cache: Path, parts: list[Any], settings: Json) -> tuple[Json, Iterator[tuple[Any, ...]]] | None:
    """What 0.1 tokenized, with which its runs go on exactly: its record, and each example with its index entry."""
    import numpy as np

    if settings["detection"] != "names" or settings["header"] is not None:
        return None
    then = {key: value for key, value in settings.items() if key not in {*SINCE_0_2, "detection", "header"}}
    folder = cache / digest([*parts[:2], then, *parts[2:], "710fa30f65c5dbe64fc0f3dc280cae1d"])
    try:
        about, index = read_json(folder / "about.json"), np.fromfile(folder / "index", "<i8,<i4,<i4,u1,?,<u8,<u8")
        size = int(index["f1"].sum())
        arrays = [
            np.memmap(folder / name, kind, "r", shape=size) for name, kind in (("tokens", "<i4"), ("weights", "<f4"))
        ]
    except (OSError, ValueError):
        return None
    examples = ((*(np.array(x[at : at + length]) for x in arrays), *entry) for at, length, _, *entry in index.tolist())
    return (about, examples) if len(index) == about["examples"] else None


def is_sound_segment(records: Any, entries: Any, tokens: Any, vocabulary_size: int) -> bool:
    """Whether a part of a teacher's cache that has no checksum, as 0.1 wrote them, agrees with itself."""
    import numpy as np

    probabilities = np.exp(records["log_p"].astype(np.float32))
    masses = np.add.reduceat(1 - probabilities[:, -1], entries["start"].astype(np.int64))
    adds_up = np.allclose(probabilities.sum(1), 1, atol=0.01) and np.allclose(masses, entries["mass"], 0.01, 0.01)
    return bool(adds_up and tokens.max() < vocabulary_size and np.diff(np.sort(tokens, axis=1)).all())


# Models and verdicts.


def _labels_task(labels: Sequence[str], *, is_closed: bool) -> Json:
    return {"kind": "labels", "labels": sorted(set(labels)), "counts": [1] * len(set(labels)), "is_closed": is_closed}


def saved_model(stored: Json, record: Mapping[str, Any], data: Mapping[str, Any], decode: Callable[[Any], str]) -> Json:
    """A `luthier.json`. `record` and `data` are the `run.json` and the data settings of its run, if it has one."""
    if "task" in stored:
        return stored
    answers = stored.get("answers") or {"labels": [], "json_types": []}
    labels = [decode(tokens[:-1]).strip() for tokens in answers["labels"]]
    if not stored.get("answers") and record.get("stages") and record["provenance"]["data"][-1]["rows"] <= 10_000:
        labels = record["stages"][-1].get("known_labels", [])  # 0.1 looked for them in that many rows.
        labels = [] if len(labels) > 12 and all(re.match(r"[-+$€£]?\d", each) for each in labels) else labels
    task = _labels_task(labels, is_closed=True) if labels else None
    task = {"kind": "json", "types": answers["json_types"]} if answers["json_types"] else task
    prompts = [name.strip() for name in (data.get("prompt") or "").split(",") if name]
    columns = stored.get("columns", {"prompts": prompts, "answer": data.get("answer")})
    return stored | {"task": task, "label_tokens": answers["labels"], "columns": columns}


def eval_set(stored: Json) -> Json:
    """An `answers/exam.json`."""
    record: Json = stored["record"]
    if stored["version"] > 1:
        return record
    questions = [[*each, text_key(each[2])] for each in record["questions"]]
    keys, lengths = {each[0]: each[-1] for each in questions}, record["lengths"] or [1.0] * record["examples"]
    items = [[keys.get(at, at), at, at, length, None] for at, length in enumerate(lengths)]
    for (good, bad), name in zip(record["comparisons"], record["names"], strict=True):
        for at in (good, bad):
            items[at] = [int(name[:16], 16), at, good if bad == good + 1 else at, lengths[at], at == good]
    task = {"kind": record["kind"]}
    if record["kind"] == "labels":
        task = _labels_task(
            [each[1] for each in record["precedents"]] + [each[3] for each in questions], is_closed=False
        )
    return {"task": task, "items": items, "questions": questions, "training_rows": record["precedents"]}


def verdict_findings(verdict: Mapping[str, Any]) -> list[str]:
    """The findings that may be published. 0.2 stored only the reasons, of which three go on to quote an answer."""
    if "findings" in verdict:
        return [each["text"] for each in verdict["findings"]]
    quoting = (
        r"(It has lost its general answers|It gives one answer to \S+ of the rows|\S+ of its answers [a-z ]+)[:,] "
    )
    return [f"{found[1]}." if (found := re.match(quoting, each)) else each for each in verdict["reasons"]]
