"""From what the user named (a model, adapter, run or checkpoint) to a base model and an adapter on it."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_download, snapshot_download, try_to_load_from_cache

from luthier.display import quoted_path, short_path
from luthier.errors import InputError
from luthier.recipe.facts import NAMES_CODE
from luthier.recipe.schema import BaseModelSpec, Quantization
from luthier.runs import moves
from luthier.runs.run import Run, is_run
from luthier.storage import read_stored, weights_digest

PATIENCE_SECONDS = 3


def cached_folder(name: str, revision: str | None) -> Path | None:
    """The cache's copy of a Hub model, which is named after its commit."""
    with suppress(ValueError):  # The name is a path.
        cached = None if Path(name).is_dir() else try_to_load_from_cache(name, "config.json", revision=revision)
        return Path(cached).parent if isinstance(cached, str) else None
    return None


def _hub_answers() -> bool:
    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):  # The HTTP library has errors of its own.
            if get_session().head(constants.ENDPOINT, timeout=PATIENCE_SECONDS).status_code < 502:
                answered.set()

    asking = threading.Thread(target=ask, daemon=True)  # No timeout covers looking up a host's name.
    asking.start()
    asking.join(PATIENCE_SECONDS)
    return answered.is_set()


def must_use_cache(name: str, revision: str | None) -> bool:
    return cached_folder(name, revision) is not None and not _hub_answers()


def has_cached_weights(name: str, revision: str | None) -> bool:
    folder = cached_folder(name, revision)
    return folder is not None and any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())


ADAPTER_CONFIG = "adapter_config.json"
BASE_FILE, BASE_VERSION = "luthier_base.json", 1
"""Beside an adapter: the changes to its base model's config, how the base was quantized in training, and the
digest of a base that is a local folder."""


def is_adapter(folder: str | Path) -> bool:
    return (Path(folder) / ADAPTER_CONFIG).is_file()


def weights_folder(name: str) -> str:
    """The folder of weights that a name stands for. A run stands for its output."""
    path = Path(name)
    if is_run(path):
        return str(path / Run(path).require_output().name)
    if (path / "run.json").is_file() and (path / "events.jsonl").is_file():
        fix = "Restore it, or name the run's output folder."
        raise InputError(short_path(path / "recipe.yaml"), "is missing.", fix)
    return name


def _require_whole(adapter: Path, config: dict[str, Any]) -> None:
    template = adapter / "chat_template.jinja"
    if "peft_type" not in config:
        cause = f"{ADAPTER_CONFIG} is damaged"
    elif not any(adapter.glob("adapter_model.*")):
        cause = "adapter_model.safetensors is missing"
    elif template.is_file() and not template.stat().st_size:
        cause = f"{template.name} is empty"
    else:
        return
    raise InputError(short_path(adapter), f"its {cause}.", "Restore it from a copy.")


def hub_adapter(name: str, revision: str | None) -> str | None:
    """The downloaded folder, if the Hub repository holds an adapter."""
    try:
        hf_hub_download(name, ADAPTER_CONFIG, revision=revision)
    except Exception:  # Whatever the cause, loading the name as a model then reports it.
        return None
    wanted = ["adapter_*", "*.json", "*.jinja", "*.txt", "*.model"]
    return str(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))


def _read(path: Path) -> dict[str, Any]:
    return read_stored(path, "Restore it from a copy.") if path.is_file() else {}


def base_notes(adapter: str | None) -> dict[str, Any]:
    notes = _read(Path(adapter, BASE_FILE)) if adapter else {}
    if notes.get("version", 0) > BASE_VERSION:
        raise InputError(adapter, "was written by a newer Luthier.", "Upgrade Luthier.")
    return notes


def trained_quantization(adapter: str | None) -> Quantization | None:
    stored = base_notes(adapter).get("quantization")
    return stored and Quantization.model_validate(stored)


def changed_base(user: str | Path, base: str, other_way: str) -> InputError:
    """The refusal for weights whose base model is not the one that they were trained from."""
    cause = "is not there any more, and was not found near it"
    if Path(base).exists():
        cause = "has changed since it was trained: its config or a .safetensors or .bin file is new or edited"
    return InputError(short_path(user), f"its base model, {short_path(base)}, {cause}.", f"Put it back.\n{other_way}")


def _base_by_run(adapter: Path, base: str) -> str | None:
    """Where the base is, for an adapter that has no digest of it but whose run may know it."""
    run, inside = moves.run_holding(adapter), moves.path_in_run(Path(base))
    began_with = run and run.record.get("provenance", {}).get("base", {}).get("name")
    if run is None or began_with is None:
        return base if Path(base).is_dir() else None
    spec = run.recipe.model
    if base not in (began_with, spec.name) and inside and (run.path / inside).is_dir():
        return str(run.path / inside)  # The weights of an earlier stage move with the run.
    if found := moves.starting_weights(run, spec):
        return found.name
    # One fingerprint covers the base and an earlier adapter, so without that adapter nothing can be checked.
    return base if spec.start_from and not Path(spec.start_from).exists() and Path(base).is_dir() else None


def _own_base(adapter: str, base: str) -> str:
    """Where the adapter's base model is now. One that has been replaced would give wrong results in silence."""
    if not Path(base).is_absolute():
        return base
    if expected := base_notes(adapter).get("base_digest"):
        run = moves.run_holding(Path(adapter))
        places = moves.places_of_weights(base, run.path if run else Path(adapter).absolute())
        found = next((place for place in places if weights_digest(Path(place)) == expected), None)
    else:
        found = _base_by_run(Path(adapter), base)
    if found is None:
        other = f"To use another base, give that as the model and add: --set model.start_from={quoted_path(adapter)}"
        raise changed_base(adapter, base, other)
    return found


def _require_no_code(adapter: str, settings: dict[str, Any], spec: BaseModelSpec) -> None:
    """An adapter's files can hold the same keys as a recipe's `model.config` and `lora.options`."""
    changes = {key: value for key, value in base_notes(adapter).get("config", {}).items() if key not in spec.config}
    named = [key for key in changes if NAMES_CODE.search(key)]
    if settings.get("megatron_config"):
        named.append("megatron_config")
    if named and not spec.trust_remote_code:
        cause = f"can load code through its setting {named[0]}, which is not done unasked."
        raise InputError(short_path(adapter), cause, "If you trust it, add: --set model.trust_remote_code=true")


def resolve_origin(spec: BaseModelSpec) -> BaseModelSpec:
    """The spec with a `name` that has weights of its own, and a `start_from` that is an adapter or `None`."""
    named_base = "name" in spec.model_fields_set
    name, start = weights_folder(spec.name), spec.start_from and weights_folder(spec.start_from)
    if is_adapter(name):
        if start:
            cause = f"--model {spec.name} is an adapter, and so is --start-from."
            raise InputError(cause=cause, fix="Name only one.", key="model.start_from")
        named_base, start, spec = False, name, spec.replace(revision=None)
    if start is None:
        return spec.replace(name=name)
    start = start if Path(start).is_dir() else hub_adapter(start, None) or start
    if not is_adapter(start):
        if named_base and name != start:
            cause = f"--start-from {spec.start_from} is not an adapter, so it replaces --model."
            raise InputError(cause=cause, fix="Name only one.", key="model.start_from")
        return spec.replace(name=start, start_from=None)
    adapter = _read(Path(start, ADAPTER_CONFIG))
    _require_whole(Path(start), adapter)
    if adapter.get("peft_type") != "LORA":
        cause = f"is a {adapter.get('peft_type')} adapter, and only LoRA is read."
        raise InputError(start, cause, "Merge it with PEFT first.")
    _require_no_code(start, adapter, spec)
    base = adapter.get("base_model_name_or_path")
    if not (named_base or base):
        raise InputError(start, "does not name its base model.", "Give it as --start-from, and the base as --model.")
    name = name if named_base else _own_base(start, str(base))
    return spec.replace(
        name=name,
        start_from=start,
        revision=spec.revision or (adapter.get("revision") if name == base else None),
        tokenizer=spec.tokenizer or (start if Path(start, "tokenizer_config.json").is_file() else None),
        config=base_notes(start).get("config", {}) | spec.config,
    )
