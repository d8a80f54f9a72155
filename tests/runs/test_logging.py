"""What a run reports to trackers and the terminal, and what it keeps of another tool's config."""

import json
import sys
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import pytest
import yaml
from helpers import ROOT, losses

import luthier
from luthier.recipe.files import read_config
from luthier.recipe.foreign.recognition import original_of
from luthier.recipe.loading import load_recipe


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", Mock())
    return sys.modules["wandb"]


def test_w_and_b_gets_the_recipe_s_name_and_tags_and_each_interval_s_mean(train, tiny, wandb):
    run = train(steps=5, set={"trackers": {"every": 2, "wandb": {"name": "first try", "tags": ["mine"]}}})
    given, each = wandb.init.call_args.kwargs, losses(run)
    assert (given["name"], given["tags"]) == ("first try", ["mine", Path(tiny()).name, "lora", "sft"])
    logged = [(call.args[0]["step"], call.args[0]["train/loss"]) for call in wandb.init().log.call_args_list]
    assert logged == [(2, fmean(each[:2])), (4, fmean(each[2:4])), (5, each[4])]


def test_a_script_s_config_is_kept_and_its_logging_steps_are_honoured(cli, tiny, data):
    arguments = {"max_steps": 6, "logging_steps": 3, "report_to": [], "hub_token": "sesame"}
    config = {"model_config": {"model_name_or_path": tiny()}, "training_config": arguments}
    config |= {"quantization_config": {"load_in_4bit": False}, "dataset_config": {"sort_by_field": ""}}
    Path("cloud.json").write_text(json.dumps(config))
    status, printed, _ = cli(
        "train", data, "--config", "cloud.json", "--out", "run", "--eval-rows", 0, "--precision", "fp32"
    )
    assert (status, [line[:8] for line in printed.splitlines() if line.startswith("step ")]) == (
        0,
        ["step 3/6", "step 6/6"],
    )
    arguments["hub_token"] = "(removed)"
    assert json.loads(Path("run/original_config.json").read_text()) == config
    assert not (luthier.train(config="run/recipe.yaml", out="again").path / "original_config.yaml").exists()


def test_no_secret_is_kept_and_a_fraction_of_the_run_is_an_interval():
    staged = read_config(ROOT / "tests/configs/staged.yaml")
    secrets = {"wandb_key": "sesame", "token": "sesame", "mirror": "https://me:sesame@example.com"}
    Path("staged.yaml").write_text(yaml.safe_dump(staged | secrets) + "# sesame")
    name, text = original_of(Path("staged.yaml"))
    assert (name, yaml.safe_load(text)) == ("original_config.yaml", staged | dict.fromkeys(secrets, "(removed)"))
    distill = ROOT / "tests/configs/distill.yaml"
    assert (
        load_recipe(distill).trackers.every
        == yaml.safe_load(distill.read_text())["training_aux"]["logging_steps_fraction"]
    )
