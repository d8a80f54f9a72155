"""SmolLM2 itself: its template, its weights and the probe's verdict on them."""

import pytest
import torch
from helpers import ROOT, losses, plain_loss, plain_model
from steps import previewed

import luthier
from luthier.recipe.schema import DEFAULT_MODEL

pytestmark = pytest.mark.real_model


def test_the_default_model_trains_on_the_fast_path_and_loads_in_peft():
    options = {"limit": 4, "order": "file", "batch_size": 4, "precision": "fp32"}
    data = ROOT / "examples/tickets.csv"
    run = luthier.train(data, steps=2, eval_data=data, eval_rows=4, set={"eval.samples": 0}, **options)
    examples = previewed(luthier.inspect(data, rows=4, **options))
    assert not run.events("notice")
    with torch.no_grad():
        assert losses(run)[0] == pytest.approx(plain_loss(plain_model(DEFAULT_MODEL), examples).item(), rel=1e-4)
        tuned = plain_loss(plain_model(DEFAULT_MODEL, run.output), examples).item()
    assert run.result["after"]["loss"] == pytest.approx(tuned, rel=1e-4)
    assert tuned < losses(run)[0] - 1
