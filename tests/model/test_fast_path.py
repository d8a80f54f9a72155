"""The fast path gives plain Transformers' loss and gradients."""

import numpy as np
import pytest
import torch
from helpers import losses, plain_loss
from steps import assert_matches, awkward_examples, example, example_losses, load, take_gradients
from tiny import ARCHITECTURES, make_model
from transformers import AutoModelForCausalLM

from luthier.kernels import attention, batch
from luthier.kernels.layers import fused_linear
from luthier.model.probe import choose_fast_paths

PADDED = {"lfm2", "bloom"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "tied"), [("lora", False), ("full", True), ("full", False)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradients_equal_plain_transformers(tiny, architecture, method, tied, device):
    model, reference, notices = load(tiny(architecture, tie_word_embeddings=tied), method, device)
    assert (model.paths.tree, len(notices)) == ((False, 1) if architecture in PADDED else (True, 0)), notices
    assert model.paths.fused
    assert model.paths.head
    for tokens in (1, 45, 1000):
        assert_matches(model, reference, awkward_examples(), tokens=tokens)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(("block", "keys_kept"), [(4, 1000), (7, 0)])
def test_small_blocks_and_chunks_change_nothing(tiny, either_path, monkeypatch, architecture, block, keys_kept):
    monkeypatch.setattr(batch, "CPU_BLOCK", block)
    monkeypatch.setattr(attention, "MOST_KEYS_KEPT", keys_kept)
    model, reference, _ = load(tiny(architecture, tie_word_embeddings=True), "full")
    model.chunk_rows = 5
    assert_matches(model, reference, awkward_examples())


@pytest.mark.parametrize("architecture", ["granite", "gemma3_text"])
def test_long_rows_change_nothing(tiny, monkeypatch, architecture):
    monkeypatch.setattr(attention, "LONG_ROW", 10)
    model, reference, _ = load(tiny(architecture, tie_word_embeddings=True))
    for tokens in (1, 45):
        assert_matches(model, reference, awkward_examples(), tokens=tokens)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_products_change_nothing(tiny, either_path):
    model, reference, notices = load(tiny("qwen2", tie_word_embeddings=True), **{"runtime.matmul": "onednn"})
    assert not notices
    assert_matches(model, reference, awkward_examples())


def test_fused_layers_outlast_changes_of_mode(tiny):
    model, _, _ = load(tiny())
    model.train().eval().train()
    inputs = torch.rand(3, 32, requires_grad=True)
    assert "RmsNorm" in model.transformer.model.norm(inputs).grad_fn.name()


def test_the_hub_s_kernels_are_never_asked_for(tiny, monkeypatch):
    asked, from_pretrained = [], AutoModelForCausalLM.from_pretrained
    monkeypatch.setattr(
        AutoModelForCausalLM,
        "from_pretrained",
        lambda *name, **options: asked.append(options.get("use_kernels")) or from_pretrained(*name, **options),
    )
    load(tiny())
    assert asked[0] is False


@pytest.mark.parametrize("gain", [0.0, 1e-9])
def test_a_vanishing_norm_gain_keeps_its_gradients(tiny, gain):
    model, reference, _ = load(tiny(), **{"runtime.fast_path": False})
    for network in (model.network, reference):
        network.get_base_model().model.layers[1].input_layernorm.weight[:5] = gain
    model.use(model.paths._replace(fused=True))
    assert_matches(model, reference, awkward_examples())


def test_a_shared_prefix_is_computed_once(tiny):
    model, reference, _ = load(tiny())
    examples = [example([*range(100, 140), row, 7, 8], 41) for row in range(6)]
    stats = assert_matches(model, reference, examples)
    assert (stats["tokens"], stats["computed_tokens"], stats["trained_tokens"]) == (6 * 43, 40 + 6 * 2, 12)


def test_rows_with_1_and_99_targets_weigh_by_token(tiny):
    model, reference, _ = load(tiny())
    assert_matches(model, reference, [example([5, 6]), example(list(range(100)))], tokens=10)


def test_changing_one_row_moves_no_other(tiny, either_path):
    model, _, _ = load(tiny())
    examples = awkward_examples()
    before = example_losses(model, examples)
    examples[3].tokens[15:] = 9
    moved = np.abs(example_losses(model, examples) - before) > 1e-5
    assert np.flatnonzero(moved).tolist() == [3]


def test_length_dependent_rope_sees_each_rows_own_length(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    folder = make_model(tmp_path / "m", "phi3", rope_parameters=rope, original_max_position_embeddings=22)
    model, reference, _ = load(folder)
    assert_matches(model, reference, [*awkward_examples(), example(list(range(23)))])


def test_a_window_that_no_layer_hands_over_turns_sharing_off(tmp_path):
    changes = {"attention_chunk_size": 16, "intermediate_size_mlp": 48, "num_local_experts": 2, "head_dim": 8}
    model, reference, notices = load(make_model(tmp_path / "m", "llama4_text", moe_layers=[], **changes))
    assert not model.paths.tree
    assert "padded rows" in notices[0]
    assert_matches(model, reference, awkward_examples())


def test_an_unknown_logit_transform_turns_the_chunked_head_off(tiny):
    model, reference, _ = load(tiny(), **{"runtime.fast_path": False})

    def bend(module, inputs, outputs):
        outputs.logits = outputs.logits + outputs.logits.sin()

    model.transformer.register_forward_hook(bend)
    reference.register_forward_hook(bend)
    model.runtime = model.runtime.replace(fast_path=True)
    notices = choose_fast_paths(model, 64, remember=False)
    assert (model.paths.head, model.paths.tree) == (None, True)
    assert "full logits" in notices[0]
    assert_matches(model, reference, awkward_examples())


@pytest.mark.parametrize("architecture", ["lfm2", "llama", "gemma2", "mixtral"])
def test_the_probe_tells_a_leak_from_16_bit_rounding(tiny, architecture, monkeypatch):
    monkeypatch.setattr("luthier.weights.model_spec.RECURRENT_LAYERS", set())  # As for a kind of layer yet to come.
    model, _, notices = load(tiny(architecture, tie_word_embeddings=True), **{"runtime.precision": "bf16"})
    assert model.paths.tree == (architecture not in PADDED), notices


def test_the_balancing_loss_of_experts_is_kept(tiny):
    model, reference, _ = load(tiny("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), "full")
    item = example(list(range(30)))
    balance = reference(input_ids=torch.arange(29)[None]).aux_loss
    expected = plain_loss(reference, [item]) + 0.5 * balance
    expected.backward()
    assert take_gradients(model, [item])["loss"] == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=2e-5)


def test_attention_dropout_has_the_right_gradient():
    layout = batch.Tree(np.array([5, 3, 3, 5, 5]), np.array([0, 1, 2, 1, 2]), torch.device("cpu"))

    def attend(query, key, value):
        torch.manual_seed(0)
        return attention.attend(None, query, key, value, luthier_tree=layout, dropout=0.4, softcap=2.0)[0]

    inputs = [torch.randn(1, heads, 5, 3, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    assert torch.autograd.gradcheck(attend, inputs, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_small_update_survives_bf16(tiny, device):
    model, _, _ = load(tiny(), device=device, **{"runtime.precision": "bf16", "runtime.fast_path": False})
    layer = model.transformer.model.layers[0].mlp.up_proj
    inputs, up = torch.randn(4000, 32, device=device).bfloat16(), layer.lora_B["default"].weight
    fused = fused_linear(layer, torch.bfloat16, False)
    with torch.no_grad():
        up *= 0.002
        update = 2 * inputs.float() @ layer.lora_A["default"].weight.T @ up.T
        with_update = fused(inputs).float(), layer(inputs).float()
        up.zero_()
        kept = [float(((each - layer(inputs).float()) * update).sum() / update.square().sum()) for each in with_update]
    assert kept[0] == pytest.approx(1, abs=0.1)
    assert kept[1] < 0.5, "PEFT's own sum loses the update, or this test proves nothing"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "method"), [("bf16", "lora"), ("bf16", "full"), ("fp16", "lora")])
def test_16_bit_loss_curves_follow_fp32(train, either_path, precision, method, device):
    options = {"steps": 12, "lr": 3e-3, "method": method, "set": {"runtime.device": device}}
    exact, rounded = (losses(train(precision=each, **options)) for each in ("fp32", precision))
    assert exact[-1] < 0.8 * exact[0]
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.02)
