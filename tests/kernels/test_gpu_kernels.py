"""The Triton kernels against plain Transformers: in fp32 through Triton's interpreter, and in 16 bits on a GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from generation.test_engine import WORDS, awkward_prompts
from helpers import plain_loss
from steps import RELATED, UNRELATED, assert_matches, awkward_examples, example, load, take_gradients
from torch.nn.functional import scaled_dot_product_attention

from luthier.generation.engine import Engine
from luthier.generation.jobs import SampledJob, Sampling
from luthier.kernels import llama
from luthier.kernels.attention import Unsupported
from luthier.kernels.batch import Tree
from luthier.sequences.packs import tree_packs

rowwise = pytest.importorskip("luthier.kernels.gpu.rowwise", reason="needs Triton")
tree_attention = pytest.importorskip("luthier.kernels.gpu.tree_attention")
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
pytestmark = [pytest.mark.gpu] * ON_GPU
START = list(range(20, 25))
FEW = [example([*START, 7, 8, 9], 3), example([*START, 7, 3, 4, 5, 6, 1], 6), example([9, 8, 7, 6])]
EXAMPLES = [awkward_examples(), [*UNRELATED, *RELATED]] if ON_GPU else [FEW]
"""The interpreter takes milliseconds for each token and kernel."""


class Rerunning:
    """In the place of CUDA's graphs: it runs the work that it was first given, on the tensors that it was given."""

    def record(self, work, *buffers):
        rest = []
        return [lambda: rest.append(work(*buffers)), lambda: rest.pop()()]


@pytest.fixture
def loaded(tiny, monkeypatch):
    def run(architecture="llama", method="lora", config=(), graphs=False, **settings):
        folder = tiny(architecture, tie_word_embeddings=True, **dict(config))
        if ON_GPU:
            monkeypatch.setenv("LUTHIER_CUDA_GRAPHS", str(int(graphs)))
            model, reference, notices = load(folder, method, "cuda", **{"runtime.precision": "fp16"} | settings)
            assert (model.paths.gpu_loss, model.paths.gpu_blocks, model.paths.graphs, notices) == (
                True,
                True,
                graphs,
                [],
            )
            return model, reference.float() if method != "qlora" else reference
        monkeypatch.setattr(llama, "FAMILIES", ())
        model, reference, _ = load(folder, method, **settings)
        monkeypatch.setattr("luthier.kernels.gpu.graphs.Pool", Rerunning)
        monkeypatch.setattr("luthier.kernels.gpu.decoder.GpuDecoder._most_recorded", lambda *_: 10_000)
        model.use(model.paths._replace(gpu_blocks=True, graphs=graphs))
        return model, reference

    return run


def gradients(network):
    return torch.cat([each.grad.flatten() for each in network.parameters() if each.requires_grad])


def assert_alike(model, reference, steps=EXAMPLES):
    for examples in steps:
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


@pytest.mark.parametrize(("heads", "width", "window"), [(4, 16, 0), (3, 24, 70), *[(8, 64, 0), (4, 128, 300)] * ON_GPU])
def test_attention_over_several_tiles_equals_a_masked_softmax(heads, width, window):
    (pack,) = tree_packs([*UNRELATED[1:], *RELATED[1:], *awkward_examples()[:2]], 10_000)
    tree, dtype = (
        Tree(pack.subtree_ends, pack.positions[0], torch.device(DEVICE)),
        torch.half if ON_GPU else torch.float,
    )
    size, key_heads = pack.tokens.size, 2 - heads % 2
    joined = torch.randn(size + 70, heads + 2 * key_heads, width, device=DEVICE).to(dtype)  # With a filler.
    grad, wide = torch.randn_like(joined[:, :heads]), joined.float().requires_grad_()
    grad[size:] = 0
    queries, keys = np.ogrid[:size, :size]
    sees = (keys <= queries) & (queries < pack.subtree_ends)
    sees &= tree.positions[queries] - tree.positions[keys] < (window or size)
    parts = wide[:size].transpose(0, 1).split([heads, key_heads, key_heads])
    plain = scaled_dot_product_attention(*parts, torch.tensor(sees, device=DEVICE), scale=0.2, enable_gqa=True)
    plain.backward(grad[:size].transpose(0, 1).float())

    table = torch.tensor(tree_attention.table_of(tree, window, len(joined)), device=DEVICE)
    given = joined.flatten(1), llama.Heads(key_heads, width, 0.2, window), table
    out, log_sums = tree_attention.attend(*given)
    found = out[:size], tree_attention.attend_backward(grad.flatten(1).contiguous(), out, log_sums, *given)
    expected, error = [plain.transpose(0, 1).flatten(1), wide.grad.flatten(1)], 0.02 if ON_GPU else 1e-4
    torch.testing.assert_close([each.float() for each in found], expected, rtol=error, atol=error)
    assert out.isfinite().all()


COMPILING = """
import triton
from triton.backends.compiler import GPUTarget
from luthier.kernels.gpu import attention, tree_attention as tree

SIZES = {"WINDOW": 4096, "KEY_HEADS": 8, "GROUP": 4, "WIDTH": 128, "PADDED": 128, "ROWS": 64, "KEYS": 64}
TYPES = dict.fromkeys(["tokens", "layer", "window"], "i32") | dict.fromkeys(["log_sums", "means", "shares"], "*fp32")
kernels = [(each, "*i32", tree.LAUNCH) for each in (tree._forward, tree._to_queries, tree._to_keys, tree._sum_shares)]
for kernel, table, options in [*kernels, (attention._keep, "*i64", {}), (attention._attend, "*i64", {"num_stages": 3})]:
    types = TYPES | dict.fromkeys(SIZES, "constexpr") | {"table": table, "scale": "fp32"}
    signature = {name: types.get(name, "*bf16") for name in kernel.arg_names}
    aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = triton.compiler.ASTSource(kernel, signature, {x: SIZES[x] for x in signature if x in SIZES}, aligned)
    print(triton.compile(source, GPUTarget("cuda", 86, 32), options).metadata.shared)
"""


def test_the_widest_heads_compile_within_a_consumer_gpu_s_shared_memory(monkeypatch, tmp_path):
    """The interpreter takes code that the compiler refuses. Compiling needs no GPU."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    ended = subprocess.run([sys.executable, "-c", COMPILING], capture_output=True, text=True)
    assert not ended.returncode, ended.stderr
    assert [int(size) <= 99 * 1024 for size in ended.stdout.split()] == [True] * 6


def test_recordings_follow_other_trees_other_sizes_and_new_weights(loaded):
    model, reference = loaded("qwen2", graphs=True)
    same_size = [example([4, 5, 6, 7, 8, 9, 10], 2), example([4, 5, 6, 3, 2, 1, 9, 8, 7, 7], 4)]
    assert_alike(model, reference, [FEW[2:], FEW, same_size, *EXAMPLES * ON_GPU, FEW[2:]])
    with torch.no_grad():
        for parameter in (*model.network.parameters(), *reference.parameters()):
            parameter.data = parameter.data * (2 if parameter.ndim == 1 else 1 if parameter.requires_grad else -1)
    assert_alike(model, reference, [same_size])


def test_a_second_pass_before_the_first_ones_backward_pass_spoils_neither(loaded):
    model, reference = loaded(graphs=True)
    halves = FEW[:1], FEW[1:]
    batches = [model.batch(tree_packs(each, 100)[0]) for each in halves]
    sum(-model.token_log_probs(each).mean() for each in batches).backward()
    sum(plain_loss(reference, each) for each in halves).backward()
    assert (gradients(model) - gradients(reference)).norm() < 0.02 * gradients(reference).norm()


@pytest.mark.parametrize("recomputes", [False, True])
def test_with_dropout_the_gradient_is_the_slope_of_the_loss(loaded, recomputes):
    model, _ = loaded(graphs=True, **{"lora.dropout": 0.3, "runtime.activation_checkpointing": recomputes})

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
    engine = assert_answers_alike(
        *loaded(architecture, method, graphs=method == "lora"), awkward_prompts() if ON_GPU else prompts
    )
    assert engine.batch.prefixes.stored


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize(("heads", "width"), [(4, 8), (14, 64), (2, 128)])
def test_answers_follow_new_weights_and_a_disabled_adapter(loaded, heads, width, graphs):
    config = {"hidden_size": 256, "head_dim": width, "num_attention_heads": heads, "initializer_range": 0.05}
    model, reference = loaded(config=config, graphs=graphs)
    prompts = [WORDS[:30] + np.random.default_rng(n).integers(3, 300, 1 + 7 * n).tolist() for n in range(24)]
    assert_answers_alike(model, reference, prompts, 9, 20)
    with torch.no_grad():
        for network in (model.network, reference):
            torch._foreach_mul_([each for each in network.parameters() if each.requires_grad], 1.5)
    assert_answers_alike(model, reference, prompts, 9, 20)
    with model.network.disable_adapter(), reference.disable_adapter():
        assert_answers_alike(model, reference, prompts, 9, 20)
