"""From what the user named (a model, adapter, run or checkpoint) to a base model and an adapter on it."""

from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download

from luthier.display import program, quoted_path, short_path
from luthier.errors import InputError, first_line
from luthier.recipe.schema import BaseModelSpec, Quantization
from luthier.runs.run import is_run
from luthier.storage import read_json

ADAPTER_CONFIG = "adapter_config.json"
BASE_FILE, BASE_VERSION = "luthier_base.json", 1
"""Beside an adapter: the changes to its base model's config, and how the base was quantized in training."""


def is_adapter(folder: str | Path) -> bool:
    return (Path(folder) / ADAPTER_CONFIG).is_file()


def weights_folder(name: str) -> str:
    """A run stands for its output."""
    path = Path(name)
    if not is_run(path):
        return name
    if not (path / "output").is_dir():
        raise InputError(
            f"{short_path(path)}: has no output yet. Finish it with `{program()} resume {quoted_path(path)}`, "
            "or name one of the folders in its checkpoints/."
        )
    return str(path / "output")


def hub_adapter(name: str, revision: str | None) -> str | None:
    """The downloaded folder, if the Hub repository holds an adapter."""
    try:
        hf_hub_download(name, ADAPTER_CONFIG, revision=revision)
    except Exception:  # Whatever the cause, loading the name as a model then reports it.
        return None
    wanted = ["adapter_*", "*.json", "*.jinja", "*.txt", "*.model"]
    return str(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path)) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{short_path(path)}: is damaged ({first_line(error)}). Restore it from a copy.") from None


def base_notes(adapter: str | None) -> dict[str, Any]:
    notes = _read(Path(adapter, BASE_FILE)) if adapter else {}
    if notes.get("version", 0) > BASE_VERSION:
        raise InputError(f"{adapter}: was written by a newer Luthier. Upgrade Luthier.")
    return notes


def trained_quantization(adapter: str | None) -> Quantization | None:
    stored = base_notes(adapter).get("quantization")
    return stored and Quantization.model_validate(stored)


def resolve_origin(spec: BaseModelSpec) -> BaseModelSpec:
    """Afterwards `name` has weights of its own, and `start_from` is an adapter's folder or `None`."""
    named_base = "name" in spec.model_fields_set
    name, start = weights_folder(spec.name), spec.start_from and weights_folder(spec.start_from)
    if is_adapter(name):
        if start:
            raise InputError(f"--model {spec.name} is an adapter, and so is --start-from. Name only one.")
        named_base, start, spec = False, name, spec.replace(revision=None)
    if start is None:
        return spec.replace(name=name)
    start = start if Path(start).is_dir() else hub_adapter(start, None) or start
    if not is_adapter(start):
        if named_base and name != start:
            raise InputError(
                f"--start-from {spec.start_from} is not an adapter, so it replaces --model. Name only one."
            )
        return spec.replace(name=start, start_from=None)
    adapter = _read(Path(start, ADAPTER_CONFIG))
    if adapter.get("peft_type") != "LORA":
        raise InputError(
            f"{start}: is a {adapter.get('peft_type')} adapter, and only LoRA is read. Merge it with PEFT first."
        )
    base = adapter.get("base_model_name_or_path")
    if not (named_base or base):
        raise InputError(f"{start}: does not name its base model. Give it as --start-from, and the base as --model.")
    name = name if named_base else str(base)
    return spec.replace(
        name=name,
        start_from=start,
        revision=spec.revision or (adapter.get("revision") if name == base else None),
        tokenizer=spec.tokenizer or (start if Path(start, "tokenizer_config.json").is_file() else None),
        config=base_notes(start).get("config", {}) | spec.config,
    )
