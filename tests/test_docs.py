import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.chart import CHARTS
from luthier.recipe.loading import load_recipe
from luthier.recipe.reference import reference
from luthier.recipe.stages import split_stages

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.md")])


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "path", sorted({*ROOT.glob("examples/*.yaml")} - {ROOT / "examples/skypilot.yaml"}), ids=name_of
)
def test_example_recipes_load(path):
    assert all(stage.data.sources for stage in split_stages(load_recipe(path)))


def test_recipe_reference_is_current():
    written = (ROOT / "docs" / "recipe.md").read_text(encoding="utf-8")
    assert written == reference(), "Run: python -m luthier.recipe.reference > docs/recipe.md"


@pytest.mark.parametrize("name", CHARTS)
def test_the_charts_show_the_documented_figures(name):
    assert CHARTS[name]() == (ROOT / "docs" / "images" / f"{name}.svg").read_text(), "Run: python -m benchmarks.chart"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_audio_script_leaves_existing_pairs_alone():
    Path("final_rvq_pairs").mkdir()
    process = subprocess.run([sys.executable, ROOT / "examples/make_audio_pairs.py"], capture_output=True, text=True)
    assert (process.returncode, "exists already" in process.stderr) == (1, True)
    assert not any(Path("final_rvq_pairs").iterdir())


def test_the_guides_commands_run(cli, tiny, encoder, seeing):
    """On a tiny model, for two steps. Other tests run the server, and GGUF needs a real tokenizer."""
    Path("examples").symlink_to(ROOT / "examples")
    runpy.run_path("examples/make_shapes.py")
    text = (ROOT / "docs/guides.md").read_text(encoding="utf-8").replace("--fail-under 0.8", "--fail-under 0")
    commands = [shlex.split(line, comments=True)[1:] for line in text.splitlines() if line.startswith("luthier ")]
    models = {f"runs/{name}": encoder for name in ("sorter", "student", "topics", "stars", "week-1")}
    for command in (each for each in commands if "serve" not in each and "gguf" not in each):
        make = seeing if "shapes" in command else models.get(command[-1], lambda: tiny(max_position_embeddings=2048))
        model = [] if "--start-from" in command else ["--model", make()]
        status, _, message = cli(*command, *([*model, "--steps", 2] if command[0] == "train" else ()))
        assert status == 0, (command, message)
    assert len(list(Path("runs").iterdir())) == 13
