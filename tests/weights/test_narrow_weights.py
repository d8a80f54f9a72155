"""A teacher that is stored in 16 bits stays so in memory, and still gives the logits of fp32."""

import json
from pathlib import Path

import pytest
import torch
from helpers import losses, plain_logits, plain_model
from steps import example
from tiny import ARCHITECTURES, make_model

from luthier.kernels import layers
from luthier.model.building import build_frozen
from luthier.model.packed_step import packer_for
from luthier.model.probe import choose_fast_paths
from luthier.model.runtime import resolve_runtime
from luthier.recipe.schema import BaseModelSpec, Runtime
from luthier.sequences.rows import singly
from luthier.weights.model_spec import read_model_spec

ROW = example(list(range(40, 70)))


def frozen(name, *, generates=False, **settings):
    model_spec = read_model_spec(BaseModelSpec(name=str(name)))
    runtime = resolve_runtime(
        Runtime(precision="fp32", **{"matmul": "default"} | settings), model_spec, torch.device("cpu"), []
    )
    model = build_frozen(model_spec, runtime, torch.device("cpu"), None, generates=generates)
    return model, choose_fast_paths(model, 64, remember=False)


@torch.no_grad()
def logits(model):
    (pack,) = packer_for(model).packs(singly([ROW]))
    return model(model.batch(pack), lambda logits, *_: ({"logits": logits}, None))[1]["logits"]


def narrow_share(model):
    sizes = [(each.numel(), each.itemsize) for each in model.parameters()]
    return sum(count for count, size in sizes if size == 2) / sum(count for count, _ in sizes)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_equal_those_of_the_model_loaded_in_fp32(tiny, monkeypatch, architecture):
    monkeypatch.setattr(layers, "WIDENED_AT_ONCE", 1000)
    folder = tiny(architecture, dtype=torch.bfloat16, tie_word_embeddings=architecture != "llama")
    model, notices = frozen(folder)
    assert (model.paths.fused, bool(model.paths.head)) == (True, True), notices
    assert narrow_share(model) > (0.2 if architecture == "mixtral" else 0.9)
    torch.testing.assert_close(logits(model), plain_logits(plain_model(folder), ROW), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("settings", [{"fast_path": False}, {"matmul": "onednn"}])
def test_every_path_widens(tiny, settings):
    folder = tiny(dtype=torch.float16)
    model, notices = frozen(folder, **settings)
    assert (narrow_share(model) > 0.9, notices) == (True, [])
    torch.testing.assert_close(logits(model), plain_logits(plain_model(folder), ROW), rtol=1e-4, atol=2e-5)


def test_files_with_more_bits_than_their_config_says_are_not_rounded(tmp_path):
    folder = make_model(tmp_path / "model")
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    model, _ = frozen(folder)
    assert narrow_share(model) == 0
    torch.testing.assert_close(logits(model), plain_logits(plain_model(folder), ROW), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "stays_narrow"),
    [
        ({"model.add_tokens": ["<new>"], "lora.train_tokens": [50], "lora.dora": True}, True),
        ({"lora.modules_to_save": ["embed_tokens", "lm_head"], "lora.bias": "all"}, True),
        ({"lora.options": {"init_lora_weights": "pissa"}}, False),
    ],
)
def test_a_run_as_teacher_keeps_what_it_trained(train, tiny, settings, stays_narrow):
    run = train(model=tiny("qwen2", dtype=torch.bfloat16, tie_word_embeddings=True), lr=1e-2, set=settings)
    (narrow, _), (wide, _) = frozen(run.path), frozen(run.path, generates=True)
    assert (narrow_share(narrow) > 0, narrow_share(wide)) == (stays_narrow, 0)
    torch.testing.assert_close(logits(narrow), logits(wide), rtol=1e-4, atol=2e-5)


def test_a_student_learns_the_same_in_less_memory(train, tiny, tmp_path):
    stored, widened = tiny(dtype=torch.bfloat16, seed=3, num_hidden_layers=6), tmp_path / "widened"
    make_model(widened)
    plain_model(stored).save_pretrained(widened)
    narrow, wide = train(teacher=stored), train(teacher=str(widened))
    assert losses(narrow) == pytest.approx(losses(wide), rel=1e-5)
    assert narrow.events("plan")[0]["memory_estimate_bytes"] < wide.events("plan")[0]["memory_estimate_bytes"]
