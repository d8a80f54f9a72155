"""What a run's result depends on, so that resuming can refuse a change, and where the result came from."""

import platform
import socket
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import luthier
from luthier.errors import InputError
from luthier.recipe.schema import Recipe
from luthier.results.held_out import changed_data
from luthier.runs.run import Run, is_run
from luthier.training.plan import Plan

LIBRARIES = ("torch", "transformers", "peft", "tokenizers", "bitsandbytes", "numpy")
FIXED_SECTIONS = ("lora", "quantization", "training", "optimizer")
FIXED_KEYS = {
    "data": (
        "order",
        "pack_text",
        "stream",
        "limit",
        "max_length",
        "text_length",
        "train_on",
        "system",
        "overlong",
        "detection",
    ),
    "eval": ("rows",),
    "model": ("config", "add_tokens", "vocab_size"),
    "teacher": ("alpha", "temperature", "divergence", "cache_top_k", "quantization"),
}


def _fixed_settings(recipe: Recipe) -> dict[str, Any]:
    settings = recipe.model_dump(mode="json")
    keys = {section: tuple(settings[section]) for section in FIXED_SECTIONS} | FIXED_KEYS
    fixed = {f"{section}.{key}": (settings[section] or {}).get(key) for section, names in keys.items() for key in names}
    return fixed | {"method": recipe.method, "the sources' weights": [source.weight for source in recipe.data.sources]}


def identify(plans: Sequence[Plan]) -> list[dict[str, Any]]:
    return [
        {
            "settings": _fixed_settings(plan.recipe),
            "base model": plan.blueprint.fingerprint(),
            "teacher": plan.teacher and plan.teacher.fingerprint(),
            "data": plan.corpus.fingerprint,
        }
        for plan in plans
    ]


def require_unchanged(run: Run, plans: Sequence[Plan]) -> None:
    stored, fix = run.required_record["identity"], "or begin a new run from one of its checkpoints with --start-from."
    if len(stored) != len(plans):
        raise InputError(f"{run.path.name}: its recipe had {len(stored)} stages. Change it back, {fix}")
    for then, now, plan in zip(stored, identify(plans), plans, strict=True):
        for key, value in then["settings"].items():
            if now["settings"].get(key) != value:
                raise InputError(
                    f"{run.path.name}: {key} was {value!r}, and cannot change within a run. Change it back, {fix}"
                )
        recipe = plan.recipe
        teacher = recipe.teacher and recipe.teacher.name
        for part, place in {"base model": recipe.model.start_from or recipe.model.name, "teacher": teacher}.items():
            if then[part] != now[part]:
                raise InputError(
                    f"{run.path.name}: its {part} ({place}) has changed since the run began. Restore it, {fix}"
                )
        if then["data"] != now["data"]:
            raise InputError(f"{changed_data(run, recipe)} Restore it, {fix}")


def _parent_run(recipe: Recipe) -> str | None:
    start = Path(recipe.model.start_from or recipe.model.name)
    return next((str(folder) for folder in start.parents[:2] if start.is_dir() and is_run(folder)), None)


def provenance(plans: Sequence[Plan]) -> dict[str, Any]:
    first = plans[0]
    installed = {name: found.version for name in LIBRARIES for found in metadata.distributions(name=name)}
    return {
        "base": {
            "name": first.recipe.model.name,
            "revision": first.blueprint.revision,
            "fingerprint": first.blueprint.fingerprint(),
        },
        "data": [
            {
                "sources": [source.path for source in plan.recipe.data.sources],
                "fingerprint": plan.corpus.fingerprint,
                "rows": plan.corpus.tally.rows,
            }
            for plan in plans
        ],
        "versions": {"luthier": luthier.__version__, "python": platform.python_version(), **installed},
        "host": {"name": socket.gethostname(), "system": platform.platform(), "device": first.hardware["device_name"]},
        "parent_run": _parent_run(first.recipe),
    }
