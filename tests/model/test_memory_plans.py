"""Plans for GPUs that are not here, and for layers that no formula covers."""

import re
import sys

import pytest
import torch
from helpers import write_jsonl
from steps import load
from tiny import make_tokenizer

from benchmarks import fake_gpu, large_plans
from benchmarks.measuring import measure
from benchmarks.random_models import config_of
from luthier import InputError
from luthier.hardware import devices
from luthier.model.building import training_skeleton
from luthier.model.memory import MemoryNeed, recurrent_bytes_per_token
from luthier.recipe.loading import load_recipe
from luthier.training import refusals
from luthier.training.plan import plan_training
from luthier.weights.model_spec import read_model_spec

ROWS = [{"prompt": f"what is {n}", "answer": "the sea is blue " * 300} for n in range(16)]
SHORT_ROWS = [{"prompt": f"{n} is the sea " * 60, "answer": f"the sea is {n}"} for n in range(16)]


def without_weights(folder, size, layers=None):
    config = config_of(size)
    config.num_hidden_layers = layers or config.num_hidden_layers
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def plan_on_gpu(model, gigabytes, settings=(), **options):
    options = {"data": write_jsonl("rows.jsonl", ROWS), "model": model, "batch_size": 8, "eval_rows": 0} | options
    with fake_gpu.card(gigabytes * 10**9):
        return plan_training(load_recipe(None, options, {"runtime.device": "cuda", **dict(settings)}), lambda _: 0)[0]


def test_a_run_that_is_too_large_is_refused_with_settings_that_do_fit(tmp_path, monkeypatch):
    model = without_weights(tmp_path / "8b", "8b", layers=8)
    with pytest.raises(InputError, match="These would fit") as refusal:
        plan_on_gpu(model, 8.5)
    assert plan_on_gpu(model, 8.5, method="qlora").hardware["memory_estimate_bytes"] < 8.5e9
    assert "--method qlora (" in str(refusal.value)
    longest = int(re.search(r"--max-length (\d+)", str(refusal.value))[1])
    assert plan_on_gpu(model, 8.5, max_length=longest).runtime.activation_checkpointing

    with pytest.raises(InputError, match="These would fit") as refusal:
        plan_on_gpu(model, 40, method="full")
    ranks = int(re.search(r"--devices (\d+) --shard", str(refusal.value))[1])
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    assert plan_on_gpu(model, 40, {"runtime.shard": True}, method="full").hardware["sharded"]
    monkeypatch.setenv("WORLD_SIZE", str(ranks // 2))
    with pytest.raises(InputError, match="needs about"):
        plan_on_gpu(model, 40, {"runtime.shard": True}, method="full")


def test_a_smaller_step_may_have_the_larger_pack():
    need = MemoryNeed(0, 0, 1, 1, longest=200, step_tokens=(650, 800))
    assert (need.pack(768), need._replace(step_tokens=(780, 800)).pack(768)) == (768, pytest.approx(460, abs=1))


def test_a_spread_model_is_planned_within_its_gpus_alone(tmp_path):
    model, spread = without_weights(tmp_path / "8b", "8b", layers=8), {"runtime.device_map": "balanced_low_0"}
    plan = plan_on_gpu(model, 9, spread | {"runtime.max_memory": {0: "4GB", 1: "8GB", "cpu": "99GB"}})
    assert plan.hardware["memory_limit_bytes"] == 12e9
    with pytest.raises(InputError, match=r"there are 4\.0 GB"):
        plan_on_gpu(model, 99, spread | {"runtime.max_memory": {0: "4GB", "cpu": "99GB"}})
    with pytest.raises(InputError, match="offloads layers"):
        plan_on_gpu(model, 99, {"runtime.device_map": {"model": 0, "lm_head": "cpu"}})


@pytest.mark.parametrize(
    ("method", "gigabytes", "ranks"), [("qlora", 16, 1), ("lora", 24, 1), ("full", 80, 1), ("full", 40, 8)]
)
def test_a_whole_run_stays_within_the_plan_on_fake_tensors(tmp_path, monkeypatch, method, gigabytes, ranks):
    """Two layers of an 8B model. `benchmarks.large_plans` does the same with all 32, which takes minutes."""
    monkeypatch.delenv("LUTHIER_DEVICE")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    job = {
        "data": write_jsonl("rows.jsonl", SHORT_ROWS * ranks),
        "model": without_weights(tmp_path / "8b", "8b", layers=2),
    }
    found = measure(large_plans.peaks, **job, method=method, gigabytes=gigabytes, ranks=ranks)
    assert (
        max(found["probe_bytes"], found["step_bytes"]) <= found["memory_estimate_bytes"] <= found["memory_limit_bytes"]
    )
    if ranks > 1:
        return
    assert max(found["verdict_bytes"], found["predict_bytes"]) <= found["memory_limit_bytes"]
    assert found["decoded_rows"] == 256
    for (few, many), budget in ((found["step_costs"], (900, 2)), (found["decoding_costs"], (450, 1))):
        assert many[0] <= min(budget[0], few[0] + 5)  # Rows of unequal lengths need a mask.
        assert few[1] == many[1] == budget[1]


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "granitemoehybrid"])
def test_recurrent_layers_are_counted_as_a_real_pass_keeps_them(tiny, architecture):
    model, _, _ = load(tiny(architecture))
    mixer = next(each for each in model.modules() if hasattr(each, "A_log"))
    inputs = torch.randn(3, 40, 32, requires_grad=True)
    with model.using(model.paths._replace(fused=False)), torch.profiler.profile(profile_memory=True) as profile:
        kept = mixer(inputs)
    held = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    recipe = load_recipe(None, {"model": tiny(architecture)}, {"lora.alpha": 32})
    (counted,) = recurrent_bytes_per_token(training_skeleton(recipe, model.model_spec), model.model_spec, 40)
    assert kept.requires_grad
    assert counted * 3 * 40 == pytest.approx(held, rel=0.15)


def test_apple_s_gpus_empty_their_cache_and_refuse_8_bit_optimizers(tiny, monkeypatch):
    mps, emptied = torch.device("mps"), []
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 100)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(devices.memory_in_use(mps)))
    for used in (30, 80):
        monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda used=used: used)
        devices.trim_cache(mps)
    assert emptied == [80]
    assert devices.is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GiB)"))
    assert devices.is_out_of_memory(RuntimeError("Invalid buffer size: 20.35 GiB"))
    recipe = load_recipe(None, {"model": tiny()}, {"optimizer.name": "adamw_8bit"})
    with pytest.raises(InputError, match="Apple"):
        refusals.require_compatible(recipe, read_model_spec(recipe.model), mps, 1)
