"""What a recipe from the browser may not do: reach outside the workspace, or run code."""

from itertools import product
from pathlib import Path

from luthier.errors import InputError, blaming
from luthier.recipe import keys
from luthier.recipe.consent import risks_in
from luthier.recipe.facts import Fact
from luthier.recipe.keys import InvalidSetting
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages
from luthier.storage import glob_matches
from luthier.web.workspace import Workspace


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
    def inside(name: str) -> str:
        if not workspace.holds(name) or ".." in Path(name).parts or not all(map(workspace.holds, glob_matches(name))):
            raise InputError(name, "is hidden or outside the workspace.", "Copy it into the workspace, or upload it.")
        return name

    require_no_risks(recipe)
    for stage in split_stages(recipe):
        for key in keys.with_fact(Fact.INPUT):
            with blaming(key):
                for name in filter(None, keys.values(stage, key)):
                    inside(name)
        for source in (*stage.data.sources, *stage.eval.data):
            for link in (path for path in Path(source.path).rglob("*") if path.is_symlink()):
                inside(str(link))
    for key in keys.with_fact(Fact.OUTPUT):
        for name in filter(None, keys.values(recipe, key)):
            with blaming(key):
                inside(name.replace("{run}", "runs/run"))
    if recipe.out and (workspace.root / recipe.out).parent not in (workspace.root, workspace.root / "runs"):
        raise InvalidSetting(
            "recipe: out", "would not be listed on this page.", "Use a name such as runs/first.", key="out"
        )
