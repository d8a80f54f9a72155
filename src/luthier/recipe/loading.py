"""Building a recipe from its layers: defaults, then a config, then options, then `--set`."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from luthier.errors import InputError, did_you_mean
from luthier.migrations import EDITION_SETTINGS, earlier_settings
from luthier.recipe import keys
from luthier.recipe.consent import require_consent
from luthier.recipe.facts import Fact
from luthier.recipe.files import parse_yaml, read_config, to_settings
from luthier.recipe.foreign.recognition import translate
from luthier.recipe.options import TRAIN_OPTIONS
from luthier.recipe.schema import RECIPE_VERSION, Recipe, Section
from luthier.recipe.stages import split_stages
from luthier.storage import glob_matches

Config = Recipe | Mapping[str, Any] | str | os.PathLike[str] | None
Overrides = Iterable[str] | Mapping[str, Any]


def holds_text(annotation: Any) -> bool:
    if get_origin(annotation) is Annotated:
        return holds_text(get_args(annotation)[0])
    if get_origin(annotation) is Literal:
        return all(isinstance(choice, str) for choice in get_args(annotation))
    if get_origin(annotation) in (tuple, dict):
        return False
    choices = [choice for choice in get_args(annotation) if choice is not type(None)]
    return annotation is str or (bool(choices) and all(map(holds_text, choices)))


def escape_separator(separator: str) -> str:
    """A separator as it is typed on one line."""
    return separator.replace("\n", "\\n").replace("\t", "\\t")


def unescape_separator(typed: str) -> str:
    return typed.replace("\\n", "\n").replace("\\t", "\t")


def _parse_override(override: str) -> tuple[str, Any]:
    path, equals, text = override.partition("=")
    if not equals or not path.strip():
        raise InputError(f"--set {override}", "expected KEY=VALUE, for example --set optimizer.lr=1e-4")
    path = path.strip()
    field = keys.fields().get(keys.generic(path))
    if "separators." in path:
        return path, unescape_separator(text)
    if field is not None and holds_text(field.annotation) and text != "null":
        return path, text  # As YAML, "no" would become false and "a: b" a mapping.
    return path, parse_yaml(text, f"--set {path}")


def map_paths(settings: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """Apply `change` to every setting that may name a file or folder."""
    settings = keys.expand(settings)
    for key in keys.with_fact(Fact.INPUT):
        for holder, name in keys.slots(settings, key):
            holder[name] = change(holder[name]) if isinstance(holder[name], str) else holder[name]
    if isinstance(stages := settings.get("stages"), list):
        settings["stages"] = [map_paths(stage, change) if isinstance(stage, dict) else stage for stage in stages]
    return settings


def require_spellable(path: str) -> None:
    """Refuse a path that the locale cannot turn into text and back."""
    encoding = sys.getfilesystemencoding()
    try:
        path.encode(encoding)
    except UnicodeEncodeError:
        fix = "Rename it." if encoding == "utf-8" else "Run Luthier with LC_ALL=C.UTF-8 or PYTHONUTF8=1."
        shown = path.encode(errors="surrogateescape").decode(errors="replace")
        raise InputError(shown, f"has characters that this locale's encoding, {encoding}, lacks.", fix) from None


def anchored(name: str, folder: Path) -> str:
    """`name` as an absolute path if it exists in `folder`; otherwise it may be a Hub name and stays as it is."""
    if not name or "\0" in name:
        return name
    path = os.path.abspath(folder / os.path.expanduser(name))  # noqa: PTH100, PTH111 (pathlib would follow links)
    require_spellable(path)
    return path if os.path.lexists(path) or any(glob_matches(path)) else name


def _as_in_a_file(value: Any) -> Any:
    """Settings from Python with only the types that YAML would give."""
    if isinstance(value, Section):
        return value.model_dump(mode="json", exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _as_in_a_file(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_in_a_file(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _config_layer(config: Config, devices: int) -> tuple[dict[str, Any], str]:
    if isinstance(config, Recipe):
        return to_settings(config, complete=False), "recipe"
    if config is None or isinstance(config, Mapping):
        settings = translate(_as_in_a_file(config or {}), Path("recipe"), devices)
        settings, origin = map_paths(settings, str), "recipe"
    else:
        path = Path(config)
        settings = translate(read_config(path), path, devices)
        settings, origin = map_paths(settings, lambda name: anchored(name, path.parent)), str(path)
    newest = {"version": (RECIPE_VERSION, "recipe format"), "defaults": (max(EDITION_SETTINGS), "defaults")}
    for key, (latest, what) in newest.items():
        if isinstance(settings.get(key), int) and settings[key] > latest:
            raise InputError(origin, f"has {what} {settings[key]}, newer than this Luthier reads.", "Upgrade Luthier.")
    if "version" in settings:
        settings.setdefault("defaults", 1)  # Every later release writes the edition beside the version.
    return settings, origin


def _with_edition(settings: dict[str, Any]) -> dict[str, Any]:
    """Put an earlier edition's defaults under the settings."""
    defaults: dict[str, Any] = {}
    for path, value in earlier_settings(settings).items():
        defaults = keys.assign(defaults, path, value)
    return keys.merge(defaults, settings)


def _yield_to(settings: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """Take these keys out of the stages, so that what the command line sets holds in all of them."""
    for stage in settings["stages"] if isinstance(settings.get("stages"), list) else ():
        for path in paths:
            *sections, leaf = path.split(".")
            if isinstance(holder := keys.lookup(stage, sections), dict):
                for key in ("steps", "epochs") if leaf in ("steps", "epochs") else (leaf,):
                    holder.pop(key, None)
    return settings


def load_recipe(
    config: Config = None,
    options: Mapping[str, Any] | None = None,
    overrides: Overrides = (),
    purpose: Literal["read", "plan", "train"] = "read",
    run_id: str | None = None,
) -> Recipe:
    """Merge and validate the layers. `options` holds `data` and `TRAIN_OPTIONS`, where `None` sets nothing.

    Unless it is only to be read, a file needs consent for its risky settings. A resumed run has that under its id.
    """
    options = options or {}
    assignments = list(overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides))
    devices = os.environ.get("WORLD_SIZE") or dict(assignments).get("runtime.devices") or options.get("devices")
    settings, origin = _config_layer(config, int(str(devices)) if str(devices).isdecimal() else 1)
    known = {option.name: (option.path, option.flag) for option in TRAIN_OPTIONS} | {"data": ("data.sources", "DATA")}
    if str(options.get("objective") or settings.get("objective")).lower() == "grpo":
        known["temperature"] = "sampling.temperature", "--temperature"
    origins: dict[str, str] = {}
    flags: dict[str, Any] = {}
    for name, value in options.items():
        if name not in known:
            raise InputError(name, "no such option.", did_you_mean(name, known))
        if value is not None:
            path, origins[known[name][0]] = known[name]
            section, _, leaf = path.rpartition(".")
            holder = flags.setdefault(section, {}) if section else flags
            holder[leaf] = os.fspath(value) if isinstance(value, os.PathLike) else value
    settings = _yield_to(keys.merge(settings, flags), list(origins))
    for path, value in assignments:
        settings = _yield_to(keys.assign(settings, path, _as_in_a_file(value)), [path])
        origins[path] = f"--set {path}"
    if isinstance(settings.get("out"), str):
        require_spellable(settings["out"])
    settings = map_paths(_with_edition(settings), lambda name: anchored(name, Path.cwd()))
    recipe = keys.validated(settings, origins, origin)
    split_stages(recipe, origin)
    if purpose != "read" and isinstance(config, str | os.PathLike):
        typed = [(path, _as_in_a_file(value)) for path, value in (*flags.items(), *assignments)]
        require_consent(recipe, origin, typed, run_id, trains=purpose == "train")
    return recipe
