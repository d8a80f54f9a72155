import re
from pathlib import Path

import pytest

from luthier import InputError, Recipe
from luthier.recipe.files import to_yaml
from luthier.recipe.loading import load_recipe


def from_text(text, name="recipe.yaml", **arguments):
    Path(name).write_text(text)
    return load_recipe(name, **arguments)


def test_precedence_is_config_then_flags_then_set():
    text = "optimizer: {lr: 3e-4}\ntraining: {seed: 1, batch_size: 1, steps: 9}\nlora: {rank: 1}"
    recipe = from_text(text, options={"seed": 2, "batch_size": 2, "epochs": 2}, overrides=["training.batch_size=3"])
    assert (recipe.optimizer.lr, recipe.lora.rank, recipe.training.seed, recipe.training.batch_size) == (3e-4, 1, 2, 3)
    assert (recipe.training.epochs, recipe.training.steps) == (2, None)


@pytest.mark.parametrize("text", ["no", "a: b", "1e3", "007", "[x]", "é\n"])
def test_text_stays_text_through_set_and_a_saved_recipe(text):
    recipe = load_recipe(overrides=[f"data.system={text}"])
    assert recipe.data.system == text
    assert from_text(to_yaml(recipe)) == recipe


def test_set_reaches_into_lists():
    recipe = from_text("data: [a.csv, b.csv]", overrides=["data.sources.1.split=test"])
    assert [(source.path, source.split) for source in recipe.data.sources] == [("a.csv", None), ("b.csv", "test")]


def test_paths_are_found_beside_the_recipe(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/rows.csv").touch()
    assert from_text("data: rows.csv", "project/r.yaml").data.sources[0].path == str(tmp_path / "project/rows.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: {max_seq_length: 5}", "data.max_seq_length: no such setting. Did you mean data.max_length?"),
        ("lora: {rnak: 5}", "Did you mean lora.rank?"),
        ("epochs: 2", "Did you mean training.epochs?"),
        ("training: {steps: 0}", "training.steps: should be greater than or equal to 1"),
        ("training: {steps: yes}", "not true or false"),
        ("optimizer: {lr: .nan}", "finite"),
        ("method: lora\nmethod: full", "line 2: method is set twice"),
        ("a: [", "line 1"),
        ("- 1", "holds no settings"),
        ("version: 99", "Upgrade Luthier"),
        ("data: &a [*a]", "aliases"),
        ("data: {sources: 5}", "data.sources"),
        ("data: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_a_wrong_recipe_names_the_place_and_the_fix(text, message):
    with pytest.raises(InputError, match=f"^recipe.yaml.*{re.escape(message)}"):
        from_text(text)


def test_a_recipe_is_frozen_and_has_short_forms():
    recipe = Recipe(model="a/b", data="rows.csv")
    assert (recipe.model.name, recipe.data.sources[0].path) == ("a/b", "rows.csv")
    assert load_recipe(recipe) == recipe
    with pytest.raises(ValueError, match="frozen"):
        recipe.method = "full"
