"""The one folder that the browser may reach: its data files, uploads and runs."""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from urllib.parse import quote

from luthier.data.chat.prompt_template import load_template
from luthier.data.readers.any_file import READERS, require_known_type
from luthier.data.readers.data_file import data_suffix
from luthier.data.readers.documents import DOCUMENTS
from luthier.display import short_path
from luthier.errors import InputError, blaming
from luthier.recipe import keys
from luthier.recipe.consent import risks_in
from luthier.recipe.facts import Fact
from luthier.recipe.keys import InvalidSetting
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages
from luthier.runs.checkpoints import list_checkpoints
from luthier.runs.run import Run, find_runs, is_run
from luthier.storage import CONFIGS, digest, glob_matches, lies_openly_in, numbered, partial_path, publish, read_json

UPLOADS, EXPORTS = "uploads", "exports"
DOWNLOADS = f"/gradio_api/file={EXPORTS}/"
MEGABYTE = 2**20
"""As Gradio counts, so that its refusal of an upload names the limit that the page states."""
MOST_LISTED, MOST_FOLDERS, LARGEST_TEMPLATE = 500, 2000, 20_000
NOT_DATA = (*CONFIGS, "events.jsonl", "pyvenv.cfg")
"""A folder with one of these is a model, a run or an environment."""


def _is_template(path: Path) -> bool:
    with suppress(InputError, OSError):
        return path.suffix == ".json" and path.stat().st_size < LARGEST_TEMPLATE and bool(load_template(str(path)))
    return False


def _is_json(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return text.startswith("{") or isinstance(json.loads(text), list)
    return bool(re.match(r"\[\s*\{", text))  # Broken JSON should be reported, not trained as prose.


@dataclass(frozen=True)
class Workspace:
    root: Path
    upload_mb: int

    def holds(self, name: str | Path) -> bool:
        return lies_openly_in(self.root / os.path.expanduser(name), self.root)  # noqa: PTH111 (pathlib raises on ~unknown)

    def name_of(self, path: str | os.PathLike[str]) -> str:
        return Path(path).relative_to(self.root).as_posix()

    def _walk(self, suffixes: Container[str] = (*READERS, ".zip")) -> Iterator[Path]:
        for folder, folders, files in islice(os.walk(self.root), MOST_FOLDERS):
            if Path(folder) != self.root and any(name in files for name in NOT_DATA):
                folders.clear()
                continue
            folders[:] = sorted(name for name in folders if name[0] != "." and name not in (EXPORTS, "node_modules"))
            paths = (Path(folder, name) for name in sorted(files) if data_suffix(name) in suffixes)
            yield from filter(self.holds, paths)

    def files(self) -> tuple[list[str], list[str]]:
        """The data files and the prompt templates. Any others can still be typed in."""
        templates = {self.name_of(path): _is_template(path) for path in islice(self._walk(), MOST_LISTED)}
        return [name for name in templates if not templates[name]], [name for name in templates if templates[name]]

    def documents(self) -> list[str]:
        return [self.name_of(path) for path in islice(self._walk(DOCUMENTS), MOST_LISTED)]

    def runs(self) -> dict[str, Run]:
        """The runs by name, newest first."""
        return {self.name_of(run): run for run in reversed(find_runs(self.root)) if self.holds(run.path)}

    def run(self, name: str | None) -> Run:
        if not name:
            raise InputError(cause="No run is picked.", fix="Pick a run first.")
        if not self.holds(name) or not is_run(self.root / name):
            raise InputError(name, "is not a run in this workspace.")
        return Run.open(self.root / name)

    def file(self, name: str | None, field: str) -> Path:
        if not name:
            raise InputError(field, "is empty.", "Drop a file above, or choose one.")
        if not (self.holds(name) and (self.root / name).is_file()):
            raise InputError(field, f"{name} is no file in the workspace.", "Drop it above, or choose another.")
        return self.root / name

    def latest_weights(self, run: Run) -> Path | None:
        """Its output, or else its newest checkpoint, unless it is running and may remove that."""
        if run.output.is_dir():
            return run.output
        return None if run.status == "running" else next((each.path for each in list_checkpoints(run.path)), None)

    def weights(self, name: str | None) -> Path:
        if (folder := self.latest_weights(self.run(name))) is None:
            raise InputError(name, "has no weights to use yet.", "Let it finish, or stop it.")
        return folder

    def model_of(self, start: str) -> str | None:
        """The model that an adapter here stands on, or a run's."""
        folder = self.root / start / ("output" if self.holds(start) and is_run(self.root / start) else "")
        with suppress(OSError, ValueError, KeyError):
            if self.holds(start):
                return short_path(read_json(folder / "adapter_config.json")["base_model_name_or_path"])
        return None

    def new_export(self, stem: str, endings: Sequence[str] = ("", ".zip", ".gguf", ".Modelfile")) -> Path:
        """A path among the exports that is free with each of the endings."""
        (folder := self.root / EXPORTS).mkdir(exist_ok=True)
        names = numbered(stem.lstrip(".") or "run")
        return folder / next(name for name in names if not any(os.path.lexists(folder / (name + x)) for x in endings))

    def download(self, export: Path) -> tuple[str, str, int]:
        """The name, address and size of a file among the exports."""
        address = DOWNLOADS[1:] + quote(export.relative_to(self.root / EXPORTS).as_posix())
        return export.name, address, export.stat().st_size

    def shared_copy(self, run: Run, name: str) -> Path | None:
        """A copy of one of a run's files among the exports, which alone can be downloaded."""
        source = run.path / name
        if not (source.is_file() and self.holds(source)):
            return None
        copy = self.root / EXPORTS / "reports" / digest(self.name_of(run))[:8] / f"{run.path.name}-{name}"
        if not copy.exists() or copy.stat().st_mtime_ns != source.stat().st_mtime_ns:
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, copy)
        return copy

    def _keep(self, staging: Path, name: str) -> str:
        """Keep an upload, under a new name if its own is taken: a run may depend on the earlier file."""
        stem, dot, suffixes = name.partition(".")
        for path in (staging.with_name(each + dot + suffixes) for each in numbered(stem)):
            if not os.path.lexists(path):
                publish(staging, path)
                break
            if path.is_file() and filecmp.cmp(staging, path, shallow=False):
                staging.unlink()
                break
        return self.name_of(path)

    def _staging(self) -> Path:
        (self.root / UPLOADS).mkdir(exist_ok=True)
        return partial_path(self.root / UPLOADS / "upload")

    def add_upload(self, uploaded: Path) -> str:
        require_known_type(uploaded.name, data_suffix(uploaded.name))
        name = re.sub(r"[^\w.-]+", "-", uploaded.name)[-80:]
        staging = Path(shutil.copyfile(uploaded, self._staging()))
        return self._keep(staging, name if name[0].isalnum() and name not in CONFIGS else f"data-{name}")

    def add_lines(self, name: str, lines: Iterable[str]) -> str:
        staging = self._staging()
        try:
            with staging.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(f"{line}\n" for line in lines)
            return self._keep(staging, name)
        finally:
            staging.unlink(missing_ok=True)

    def add_pasted(self, text: str) -> str:
        content = text.encode(errors="backslashreplace")
        if len(content) > self.upload_mb * MEGABYTE:
            fix = "Put it in the workspace as a file instead."
            raise InputError(cause=f"The text is over {self.upload_mb:,} MB.", fix=fix, key="data.separators.examples")
        staging = self._staging()
        staging.write_bytes(content)
        return self._keep(staging, "pasted.json" if _is_json(text.strip()) else "pasted.txt")


def require_no_risks(recipe: Recipe) -> None:
    """The page cannot tell who wrote a recipe, so it refuses all that a terminal would ask consent for."""
    for risk in risks_in(recipe):
        raise InputError(f"recipe: {risk.key}", f"{risk.deed}, so it works only from a terminal.", key=risk.key)
    for stage, key in product(split_stages(recipe), ("rewards.use", "eval.metric")):
        (names,) = keys.values(stage, key)
        if any(str(name).startswith("judge:") for name in (names if isinstance(names, list) else [names])):
            cause = "names a judge, which may lie outside the workspace, so it works only from a terminal."
            raise InputError(f"recipe: {key}", cause, key=key)


def require_confined(recipe: Recipe, workspace: Workspace) -> None:
    def require_inside(name: str) -> None:
        if not workspace.holds(name) or ".." in Path(name).parts or not all(map(workspace.holds, glob_matches(name))):
            raise InputError(name, "is hidden or outside the workspace.", "Copy it into the workspace, or upload it.")

    require_no_risks(recipe)
    for stage in split_stages(recipe):
        for key in keys.with_fact(Fact.INPUT):
            with blaming(key):
                for name in filter(None, keys.values(stage, key)):
                    require_inside(name)
        for source in (*stage.data.sources, *stage.eval.data):
            for link in (path for path in Path(source.path).rglob("*") if path.is_symlink()):
                require_inside(str(link))
    for key in keys.with_fact(Fact.OUTPUT):
        for name in filter(None, keys.values(recipe, key)):
            with blaming(key):
                require_inside(name.replace("{run}", "runs/run"))
    if recipe.out and (workspace.root / recipe.out).parent not in (workspace.root, workspace.root / "runs"):
        fix = "Use a name such as runs/first."
        raise InvalidSetting("recipe: out", "would not be listed on this page.", fix, key="out")
