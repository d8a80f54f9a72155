"""What a recipe from the browser may not do: reach outside the workspace, or run code."""

import re
from pathlib import Path

from luthier.errors import InputError
from luthier.recipe.loading import map_paths
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages
from luthier.storage import glob_matches
from luthier.web.workspace import Workspace

NAMES_CODE = re.compile(r"^_|implementation|auto_map|quantization_config|megatron|kernel|custom")
"""Keys through which Transformers or PEFT import a module, or fetch a kernel from the Hub."""


def _ways_to_run_code(stage: Recipe) -> list[str]:
    switches = {
        "model.trust_remote_code": stage.model.trust_remote_code,
        "teacher.trust_remote_code": stage.teacher and stage.teacher.trust_remote_code,
        "model.attention": stage.model.attention not in (None, "eager", "sdpa"),
    }
    passed_on = {"model.config": stage.model.config, "lora.options": stage.lora.options}
    return [key for key, is_on in switches.items() if is_on] + [
        f"{section}.{key}" for section, options in passed_on.items() for key in options if NAMES_CODE.search(key)
    ]


def require_no_remote_code(recipe: Recipe) -> None:
    for stage in split_stages(recipe):
        for key in _ways_to_run_code(stage):
            raise InputError(f"recipe: {key}: can run code from elsewhere, so it works only from a terminal.")


def require_confined(recipe: Recipe, workspace: Workspace) -> None:
    def inside(name: str) -> str:
        if not workspace.holds(name) or ".." in Path(name).parts or not all(map(workspace.holds, glob_matches(name))):
            raise InputError(f"{name}: is hidden or outside the workspace. Copy it into the workspace, or upload it.")
        return name

    require_no_remote_code(recipe)
    for stage in split_stages(recipe):
        map_paths(stage.model_dump(mode="json"), inside)
        for source in (*stage.data.sources, *stage.eval.data):
            for link in (path for path in Path(source.path).rglob("*") if path.is_symlink()):
                inside(str(link))
    written = [export.out.replace("{run}", "runs/run") for export in recipe.export if export.to != "hub"]
    for name in filter(None, [recipe.out, recipe.markers.while_training, *written]):
        inside(name)
    if recipe.out and (workspace.root / recipe.out).parent not in (workspace.root, workspace.root / "runs"):
        raise InputError("recipe: out: would not be listed on this page. Use a name such as runs/first.")
