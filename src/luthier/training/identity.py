"""What a run's result depends on, so that resuming can refuse a change, and where the result came from."""

import platform
import socket
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import numpy as np

from luthier.errors import InputError
from luthier.evaluation.records import changed_data, load_groups
from luthier.migrations import setting_key
from luthier.recipe import keys
from luthier.recipe.facts import Fact
from luthier.recipe.schema import Recipe
from luthier.runs.checkpoints import list_checkpoints
from luthier.runs.moves import stages_now
from luthier.runs.results import Identity, Provenance
from luthier.runs.run import Run
from luthier.sequences.rows import Example, examples_of
from luthier.storage import glob_matches
from luthier.training.plan import Plan
from luthier.version import __version__

LIBRARIES = ("torch", "transformers", "peft", "tokenizers", "bitsandbytes", "numpy")


def _setting(recipe: Recipe, key: str) -> Any:
    found = keys.values(recipe, key)
    return found if ".sources." in key else next(iter(found), None)


def _fixed_settings(recipe: Recipe) -> dict[str, Any]:
    fixed = keys.with_fact(Fact.FIXED)
    return {
        key: _setting(recipe, key) for key in keys.leaves() if f"{key}.".startswith(tuple(f"{each}." for each in fixed))
    }


def _fingerprints(plan: Plan) -> dict[str, str]:
    return {"base model": plan.model_spec.fingerprint(), **plan.objective.fingerprints()}


def identify(plan: Plan) -> Identity:
    unsettled = ("training.steps", "training.epochs", *plan.recipe.search) if plan.recipe.minutes else ()
    settings = {key: value for key, value in _fixed_settings(plan.recipe).items() if key not in unsettled}
    return cast(Identity, {"settings": settings, "data": plan.corpus.fingerprint, **_fingerprints(plan)})


def _require_same_search(run: Run, recipe: Recipe) -> None:
    """The first trial has the recipe's own values, and the others were drawn from around them."""
    if not (recipe.minutes and (tuning := run.record.get("tuning"))):
        return
    for key, value in tuning["trials"][0]["settings"].items():
        if key not in recipe.search or _setting(recipe, key) != value:
            cause = f"{key} is being searched, and that cannot change within a run."
            raise InputError(run.path.name, cause, "Leave it as it was, or begin a new run.", key=key)


def _is_only_read_otherwise(run: Run, plan: Plan, number: int) -> bool:
    """Whether a stage's data and its settings are as they were, so that only a later Luthier has changed its rows."""
    record, stored = run.required_record, stages_now(run)[number]
    data = plan.recipe.data
    if record["provenance"]["versions"]["luthier"] == __version__ or data.stream or not run.held_out_path.exists():
        return False
    if any(value != getattr(data, key) for key, value in stored.data if key not in ("max_length", "text_length")):
        return False
    names = [source.path for source in (*data.sources, *stored.eval.data)] + [data.template, stored.model.tokenizer]
    # Hub data is tied to its commit, and matches no file here.
    paths = [
        Path(match) for name in filter(None, names) for match in (name, *glob_matches(name)) if Path(match).exists()
    ]
    return all(each.stat().st_mtime < record["created"] for path in paths for each in (path, *path.rglob("*")))


def _prompt_or_text(example: Example) -> bytes:
    start = example.last_answer[0] if len(example.trained) else 0
    return example.tokens[: start if start > 1 else None].tobytes()


def _adopt_mended_rows(run: Run, plans: Sequence[Plan]) -> list[int]:
    """Let a run from an earlier release train on its data as that is read now, and keep its own held-out rows.

    Returns the numbers of the stages whose rows differ.
    """
    stages = enumerate(zip(run.required_record["identity"], plans, strict=False))
    changed = [(at, plan) for at, (then, plan) in stages if then["data"] != plan.corpus.fingerprint]
    mended = [at for at, plan in changed if _is_only_read_otherwise(run, plan, at)]
    if len(plans) - 1 in mended:
        corpus, held_out = plans[-1].corpus, load_groups(run.held_out_path)
        prompts, keys = set(map(_prompt_or_text, examples_of(held_out))), corpus.table.index["key"]
        has_one = [_prompt_or_text(corpus.table.example(at)) in prompts for at in range(len(keys))]
        longest = max([corpus.longest, *map(len, examples_of(held_out))])
        left_out = np.unique(keys[has_one])
        rest = corpus.without(np.isin(keys, left_out))
        plans[-1].corpus = replace(rest, held_out=held_out, left_out=left_out, longest=longest)
    return mended


def _require_unchanged(run: Run, plans: Sequence[Plan], mended: Sequence[int]) -> None:
    stored, fix = run.required_record["identity"], "or begin a new run from one of its checkpoints with --start-from."
    if not list_checkpoints(run.path):
        fix = "or begin a new run."
    if len(stored) != len(plans):
        raise InputError(run.path.name, f"its recipe had {len(stored)} stages.", f"Change it back, {fix}")
    for number, (then, plan) in enumerate(zip(stored, plans, strict=True)):
        recipe = plan.recipe
        if recipe.minutes and "training.steps" in then["settings"]:
            cause = "its steps are settled, so minutes cannot be set any more."
            raise InputError(run.path.name, cause, f"Leave it out, {fix}", key="minutes")
        _require_same_search(run, recipe)
        for key, value in then["settings"].items():
            if _setting(recipe, setting_key(key)) != value:
                cause = f"{key} was {value!r}, and cannot change within a run."
                raise InputError(run.path.name, cause, f"Change it back, {fix}", key=setting_key(key))
        for part, fingerprint in _fingerprints(plan).items():
            if then.get(part) != fingerprint:
                name = _setting(recipe, f"{part}.name") or recipe.model.start_from or recipe.model.name
                cause = f"its {part} ({name}) has changed since the run began."
                raise InputError(run.path.name, cause, f"Restore it, {fix}")
        if then["data"] != plan.corpus.fingerprint and number not in mended:
            raise InputError(run.path.name, changed_data(recipe), f"Restore it, {fix}", key="data.sources")


def fit_plans_to_run(run: Run, plans: Sequence[Plan]) -> bool:
    """Make the plans those that the run goes on with, or refuse what has changed. Returns whether rows were mended."""
    mended = _adopt_mended_rows(run, plans)
    _require_unchanged(run, plans, mended)
    corpus = plans[-1].corpus
    if plans[-1].chooses_scored_rows and run.held_out_path.exists():  # `--minutes` may have cut them.
        corpus.held_out = corpus.scorable.first(len(load_groups(run.held_out_path)))
    return bool(mended)


def provenance(plans: Sequence[Plan]) -> Provenance:
    first = plans[0]
    installed = {name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
    return {
        "base": {
            "name": first.recipe.model.name,
            "revision": first.model_spec.revision,
            "fingerprint": first.model_spec.fingerprint(),
        },
        "data": [
            {
                "sources": [source.path for source in plan.recipe.data.sources],
                "fingerprint": plan.corpus.fingerprint,
                "rows": plan.corpus.tally.rows,
            }
            for plan in plans
        ],
        "versions": {"luthier": __version__, "python": platform.python_version(), **installed},
        "host": {"name": socket.gethostname(), "system": platform.platform(), "device": first.hardware["device_name"]},
        "parent_run": str(first.parent.run.path) if first.parent else None,
    }
