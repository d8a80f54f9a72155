"""The verbs about this machine."""

from pathlib import Path
from typing import Any

from luthier.api.common import PathLike, libraries, progress_of, runtime_to_try, taking_turns
from luthier.errors import InputError, explaining_os_errors
from luthier.recipe.loading import Overrides, load_recipe
from luthier.runs.run import Listener


@explaining_os_errors()
def doctor(*, precision: str | None = None, set: Overrides = (), on_event: Listener | None = None) -> dict[str, Any]:
    """Try each fast path on this machine against the plain model, as `luthier doctor --json` prints it."""
    runtime = runtime_to_try(load_recipe(None, {"precision": precision}, set))
    with taking_turns(on_event), libraries():
        from luthier.training.doctor import diagnose

        return dict(diagnose(runtime, progress_of(on_event)))


@explaining_os_errors()
def clean(folder: PathLike = ".", *, remove: bool = False) -> dict[str, Any]:
    """What the caches and the checkpoints of the runs in `folder` take. With `remove`, what nothing needs goes."""
    from dotenv import load_dotenv

    from luthier.runs import cleaning

    if not Path(folder).is_dir():
        raise InputError(folder, "no such folder.", "Name the one that holds the runs.")
    load_dotenv(Path.cwd() / ".env")  # It may say where the cache is.
    return dict(cleaning.clean(Path(folder), remove=remove))
