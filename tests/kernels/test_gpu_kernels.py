"""The Triton kernels against plain Transformers: in fp32 through Triton's interpreter, and in 16 bits on a GPU."""

from functools import partial

import numpy as np
import pytest
import torch
from generation.test_engine import WORDS, awkward_prompts
from helpers import plain_loss
from steps import RELATED, UNRELATED, RowByRow, assert_matches, awkward_examples, example, load, take_gradients

from luthier.generation.engine import Engine
from luthier.generation.jobs import SampledJob, Sampling
from luthier.kernels import llama, varlen
from luthier.kernels.attention import Unsupported

rowwise = pytest.importorskip("luthier.kernels.gpu.rowwise", reason="needs Triton")
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
pytestmark = [pytest.mark.gpu] * ON_GPU
START = list(range(20, 25))
FEW = [example([*START, 7, 8, 9], 3), example([*START, 7, 3, 4, 5, 6, 1], 6), example([9, 8, 7, 6])]
EXAMPLES = [awkward_examples(), [*UNRELATED, *RELATED]] if ON_GPU else [FEW]
"""The interpreter takes milliseconds for each token and kernel."""


@pytest.fixture
def loaded(tiny, monkeypatch):
    def run(architecture="llama", method="lora", config=(), **settings):
        folder = tiny(architecture, tie_word_embeddings=True, **dict(config))
        if ON_GPU:
            model, reference, notices = load(folder, method, "cuda", **{"runtime.precision": "fp16"} | settings)
            assert (model.paths.gpu_loss, model.paths.gpu_blocks, notices) == (True, True, [])
            return model, reference.float() if method != "qlora" else reference
        monkeypatch.setattr(varlen, "Flash", partial(RowByRow, []))
        monkeypatch.setattr(llama, "FAMILIES", ())
        model, reference, _ = load(folder, method, **settings)
        model.use(model.paths._replace(gpu_blocks=True))
        return model, reference

    return run


def gradients(network):
    return torch.cat([each.grad.flatten() for each in network.parameters() if each.requires_grad])


def assert_alike(model, reference):
    for examples in EXAMPLES:
        if not ON_GPU:
            assert_matches(model, reference, examples)
            continue
        reference.zero_grad()
        (expected := plain_loss(reference, examples)).backward()
        assert take_gradients(model.train(), examples)["loss"] == pytest.approx(expected.item(), rel=0.003)
        assert (gradients(model) - gradients(reference)).norm() < 0.02 * gradients(reference).norm()


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_loss_and_gradients_equal_plain_transformers(loaded, architecture, method):
    assert_alike(*loaded(architecture, method))


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "qlora"},
        {"runtime.activation_checkpointing": True},
        {"lora.target_modules": ["q_proj", "v_proj", "up_proj"]},
        {"architecture": "qwen2", "lora.bias": "all"},
        {"config": {"hidden_size": 96, "head_dim": 24, "num_attention_heads": 6, "intermediate_size": 1100}},
    ],
)
def test_other_settings_equal_plain_transformers(loaded, settings):
    assert_alike(*loaded(**settings))


@pytest.mark.parametrize("recomputes", [False, True])
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(loaded, recomputes):
    model, _ = loaded(**{"lora.dropout": 0.3, "runtime.activation_checkpointing": recomputes})

    def loss(seed=0):
        torch.manual_seed(seed)
        return take_gradients(model.train(), FEW)["loss"]

    assert loss(1) != loss()
    slope, trained = gradients(model), list(model.trainable().values())
    start, found = torch.nn.utils.parameters_to_vector(trained).detach(), []
    for step in (0.02, -0.02):
        torch.nn.utils.vector_to_parameters(start + step * slope / slope.norm(), trained)
        found.append(loss())
    assert (found[0] - found[1]) / 0.04 == pytest.approx(slope.norm().item(), rel=0.05)


@pytest.mark.skipif(ON_GPU, reason="the probe would have turned them off")
def test_adapters_that_differ_between_blocks_are_left_to_torch(loaded):
    with pytest.raises(Unsupported, match="same adapters"):
        loaded(**{"lora.options": {"layers_to_transform": [1]}})


@pytest.mark.parametrize("size", [300, 8192 + 77])
def test_cross_entropy_with_several_targets_in_a_row(size):
    torch.manual_seed(0)
    logits = (30 * torch.randn(3, size, device=DEVICE)).requires_grad_()
    rows, tokens = torch.tensor([[0, 0, 0, 1, 2, 2], [5, size - 1, 5, 0, 9, 200]], device=DEVICE)
    weights, expected = torch.rand(6, device=DEVICE), -logits.log_softmax(-1)[rows, tokens]
    (expected @ weights).backward()
    found = logits.detach().clone()
    torch.testing.assert_close(rowwise.cross_entropy(found, rows, tokens, None), expected)
    assert found.equal(logits)
    torch.testing.assert_close(rowwise.cross_entropy(found, rows, tokens, weights), expected)
    torch.testing.assert_close(found, logits.grad)


def assert_answers_alike(model, reference, prompts, most_rows=3, most_tokens=3):
    engine = Engine(model.eval()) if ON_GPU else unchecked_engine(model)
    assert not engine.notices
    engine.batch.most_rows, engine.batch.prefixes.fewest_saved = most_rows, 12
    jobs = [SampledJob(each, Sampling(most_tokens - n % 3, 1.0, seed=n)) for n, each in enumerate(prompts)]
    for job in list(engine.in_order(jobs)):
        with torch.no_grad():
            logits = reference(torch.tensor([job.context], device=DEVICE)).logits[0, len(job.prompt) - 1 : -1]
        expected = logits.float().log_softmax(-1)[range(len(job.tokens)), job.tokens].cpu()
        found = torch.tensor([each.log_prob for each in job.drawn])
        torch.testing.assert_close(found, expected, atol=0.05 if ON_GPU else 1e-4, rtol=0)
    return engine


def unchecked_engine(model):
    """Its own check would take the interpreter as long as the test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("luthier.generation.engine.objection_to_engine", lambda _: None)
        return Engine(model.eval())


@pytest.mark.parametrize(("architecture", "method"), [("llama", "qlora"), ("mistral", "lora"), ("qwen3", "full")])
def test_answers_have_plain_transformers_probabilities(loaded, architecture, method):
    prompts = [WORDS[:14] + WORDS[20:22], WORDS[:14] + WORDS[30:31], WORDS[40:42], WORDS[:13] + WORDS[50:51]]
    engine = assert_answers_alike(*loaded(architecture, method), awkward_prompts() if ON_GPU else prompts)
    assert engine.batch.prefixes.stored


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "width"), [(4, 8), (14, 64), (2, 128)])
def test_answers_follow_new_weights_and_a_disabled_adapter(loaded, heads, width):
    config = {"hidden_size": 256, "head_dim": width, "num_attention_heads": heads, "initializer_range": 0.05}
    model, reference = loaded(config=config)
    prompts = [WORDS[:30] + np.random.default_rng(n).integers(3, 300, 1 + 7 * n).tolist() for n in range(24)]
    assert_answers_alike(model, reference, prompts, 9, 20)
    with torch.no_grad():
        for network in (model.network, reference):
            torch._foreach_mul_([each for each in network.parameters() if each.requires_grad], 1.5)
    assert_answers_alike(model, reference, prompts, 9, 20)
    with model.network.disable_adapter(), reference.disable_adapter():
        assert_answers_alike(model, reference, prompts, 9, 20)
