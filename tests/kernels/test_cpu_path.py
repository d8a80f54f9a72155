"""Whole models on the CPU kernels: when they are used, and that they give what plain Transformers and torch give."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, losses, plain_loss, plain_model
from steps import assert_matches, awkward_examples, example, example_losses, load, previewed, take_gradients
from tiny import make_model

import luthier
from luthier.errors import InputError
from luthier.kernels.cpu import library
from luthier.model import probe, runtime
from luthier.recipe.schema import Optimizer
from luthier.training.optimizers import Updater, build_optimizer

RANDOM = np.random.default_rng(0)
START = RANDOM.integers(0, 300, 70).tolist()
LONG = [example([*START, *RANDOM.integers(0, 300, size)], 60) for size in (150, 3, 70)]
WINDOWS = {"use_sliding_window": True, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd sizes": ("llama", {"hidden_size": 36, "intermediate_size": 71, "num_attention_heads": 6, "head_dim": 10}),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
    "mistral": ("mistral", {"sliding_window": 90}),
    "qwen2": ("qwen2", WINDOWS),
    "qwen3": ("qwen3", WINDOWS | {"head_dim": 80}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1, 1], "pad_token_id": 0}),
}


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def gradients(model):
    return torch.cat([each.grad.flatten() for each in model.trainable().values()])


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_rows_of_many_blocks_equal_plain_transformers(tmp_path, two_threads, variant, method):
    architecture, changes = VARIANTS[variant]
    model, reference, notices = load(make_model(tmp_path / "m", architecture, **changes), method, longest=300)
    assert (model.paths.native, notices) == (True, [])
    assert_matches(model, reference, [*LONG, *awkward_examples()])


@pytest.mark.parametrize(
    "settings",
    [
        {"runtime.activation_checkpointing": True},
        {"runtime.matmul": "default"},
        {"lora.rank": 3, "lora.target_modules": ["k_proj", "down_proj", "lm_head"]},
        {"lora.bias": "all"},
        {"lora.train_tokens": [5, 9]},
    ],
    ids=str,
)
def test_other_settings_equal_plain_transformers(tiny, settings):
    model, reference, notices = load(tiny("qwen2", tie_word_embeddings=False), **settings)
    assert (model.paths.native, notices) == (True, [])
    assert_matches(model, reference, awkward_examples())


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_gradient_with_dropout_is_the_slope_of_the_loss(tiny, recomputes):
    model, _, _ = load(tiny(), **{"lora.dropout": 0.3, "runtime.activation_checkpointing": recomputes})
    assert model.paths.native

    def loss(seed=0):
        torch.manual_seed(seed)
        return take_gradients(model.train(), LONG)["loss"]

    def move(distance):
        for each, grad in zip(model.trainable().values(), grads, strict=True):
            each.data += distance * grad

    assert loss(1) != loss()
    grads, square = [each.grad.clone() for each in model.trainable().values()], float(gradients(model).square().sum())
    move(0.01)
    above = loss()
    move(-0.02)
    assert (above - loss()) / 0.02 == pytest.approx(square, rel=0.01)


def test_dora_is_left_to_torch_and_says_so(tiny):
    model, reference, notices = load(tiny(), **{"lora.dora": True})
    assert not model.paths.native
    assert notices == ["Luthier's CPU kernels are off, so this model runs more slowly: its adapter is not plain LoRA."]
    assert_matches(model, reference, awkward_examples())


def test_adamw_takes_torch_s_steps(tiny):
    model, _, _ = load(tiny(), "full")
    other, settings = deepcopy(model.network), Optimizer(lr=0.01, weight_decay=0.1, max_grad_norm=0.5)
    updater, twins = Updater(model, settings), dict(zip(model.parameters(), other.parameters(), strict=True))
    groups = [
        group | {"params": [twins[each] for each in group["params"]]}
        for group in build_optimizer(model, settings).param_groups
    ]
    theirs = torch.optim.AdamW([group | {"fused": False} for group in groups])
    for _ in range(4):
        take_gradients(model, awkward_examples())
        for each, twin in twins.items():
            twin.grad = each.grad.clone()
        norm = updater.gradient_norm()
        assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(other.parameters(), 0.5)), rel=1e-5)
        updater.update(0.01, norm)
        theirs.step()
    torch.testing.assert_close(list(twins), list(twins.values()), rtol=1e-5, atol=1e-6)


def test_a_changed_kernel_is_probed_again_and_turned_off(tiny, monkeypatch):
    assert load(tiny())[0].paths.native
    monkeypatch.setattr(library.kernels(), "rope", lambda *_: None)
    assert load(tiny())[0].paths.native, "the verdict is remembered, or this test proves nothing"
    monkeypatch.setattr(probe, "fingerprint", lambda: "another build")
    model, reference, notices = load(tiny())
    assert not model.paths.native
    assert "differ from the plain model's" in notices[0]
    assert_matches(model, reference, awkward_examples())


def test_without_a_build_torch_trains_alike_and_doctor_says_why(train, monkeypatch):
    expected = losses(train())
    monkeypatch.setattr(library, "build_name", lambda: None)
    monkeypatch.setattr(probe, "fingerprint", lambda: None)
    assert losses(train()) == pytest.approx(expected, rel=1e-4)
    found = next(each for each in luthier.doctor()["checks"] if each["name"] == "CPU kernels")
    assert (found["status"], "GCC or Clang" in found["detail"]) == ("fell back", True)
    with pytest.raises(InputError, match="were not compiled"):
        train(precision="int8")


def test_int8_keeps_the_gradient_s_direction_and_evaluates_with_the_real_weights(tiny):
    model, reference, notices = load(tiny(), longest=300, **{"runtime.precision": "int8"})
    assert (model.paths.int8, notices) == ("both", [])
    plain_loss(reference, LONG).backward()
    expected = torch.cat([each.grad.flatten() for each in reference.parameters() if each.requires_grad])
    take_gradients(model.train(), LONG)
    assert not torch.allclose(gradients(model), expected, rtol=1e-4, atol=1e-6)
    assert torch.cosine_similarity(gradients(model), expected, 0) > 0.99
    exact = [plain_loss(reference, [each]).item() for each in LONG]
    assert example_losses(model, LONG) == pytest.approx(exact, rel=2e-6)
    # Preferences and rewards subtract log-probabilities that were taken without a gradient.
    (pack,) = probe.tree_packs(LONG, 1000)
    with torch.no_grad():
        without_gradient = model.token_log_probs(model.batch(pack))
    torch.testing.assert_close(model.token_log_probs(model.batch(pack)), without_gradient)


@pytest.mark.parametrize(("spoilt", "ways"), [({"both"}, "backward"), ({"both", "backward"}, "")])
def test_int8_is_taken_only_as_far_as_the_cosine_allows(tiny, monkeypatch, spoilt, ways):
    def noisy(model, paths):
        found = true_gradient(model, paths)
        return found + (paths.int8 in spoilt) * 0.3 * found.std() * torch.randn_like(found)

    true_gradient = probe._passage_gradient
    monkeypatch.setattr(probe, "_passage_gradient", noisy)
    model, _, notices = load(tiny(), **{"runtime.precision": "int8"})
    assert (model.paths.int8, model.paths.native) == (ways, True)
    assert ["cosine of 0.95" in each for each in notices] == ([] if ways else [True])


def test_a_run_in_int8_repeats_resumes_and_is_judged_by_its_real_weights(
    train, crashed, inspect, tiny, data, two_threads
):
    options = {"precision": "int8", "steps": 6, "batch_size": 8, "save_every": 2, "eval_data": data, "eval_rows": None}
    run = train(**options)
    assert run.events("plan")[0]["precision"] == "int8"
    assert losses(run) != losses(train(**options | {"precision": "fp32"}))
    assert losses(luthier.train(config=run.path / "recipe.yaml")) == losses(run)
    assert_same_weights(luthier.resume(crashed(at={"event": "step", "step": 5}, **options)).output, run.output)
    expected = plain_loss(plain_model(tiny(), run.output), previewed(inspect(data))).item()
    assert run.result["after"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert luthier.train(config=run.path / "recipe.yaml", precision="fp32").recipe.runtime.precision == "fp32"


@pytest.mark.parametrize(
    ("rates", "options", "expected"),
    [
        ({"fp32 luthier": 1, "int8": 2}, {}, ("int8", "luthier")),
        ({"fp32 luthier": 1, "int8": 1.1}, {}, ("fp32", "luthier")),
        ({"fp32 luthier": 1, "int8": 2, "fp32 default": 4}, {}, ("fp32", "default")),
        ({"fp32 luthier": 1, "int8": 2}, {"precision": "fp32"}, ("fp32", "luthier")),
        ({"fp32 luthier": 1, "int8": 2}, {"method": "full"}, ("fp32", "luthier")),
        ({"fp32 luthier": 1, "int8": 2}, {"set": {"defaults": 2}}, ("fp32", "luthier")),
    ],
)
def test_int8_is_the_default_only_where_it_is_faster_and_allowed(train, monkeypatch, rates, options, expected):
    monkeypatch.setattr(runtime, "NARROWEST_TIMED", 0)
    monkeypatch.setattr(runtime, "_kernel_rates", lambda _: rates)
    chosen = train(steps=1, **options).recipe.runtime
    assert (chosen.precision, chosen.matmul) == expected


def test_int8_is_refused_where_it_cannot_apply(train, tiny):
    with pytest.raises(InputError, match="no frozen layers"):
        train(precision="int8", method="full")
    with pytest.raises(InputError, match="Llama-shaped"):
        train(precision="int8", model=tiny("gpt2"))
    with pytest.raises(InputError, match="only for training"):
        luthier.load(tiny(), precision="int8")


def test_a_stored_int8_is_given_up_where_the_weights_are_trained(train):
    run = luthier.train(config=train(precision="int8").path / "recipe.yaml", method="full")
    assert run.recipe.runtime.precision == "fp32"
    assert "int8 cannot be used" in " ".join(run.events("plan")[0]["warnings"])


def test_a_verdict_from_without_dropout_is_not_taken_for_a_run_with_it(train, tiny):
    model = tiny(attention_dropout=0.1)
    train([{"prompt": f"row {n}", "chosen": "red", "rejected": "blue"} for n in range(8)], model=model, objective="dpo")
    assert train(model=model).status == "done"
