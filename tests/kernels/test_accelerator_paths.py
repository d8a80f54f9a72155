"""What is built for GPUs, as far as a CPU can run it. The tests marked gpu run the real kernels."""

import re
from functools import partial
from inspect import signature
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from helpers import assert_same_weights, plain_loss
from steps import (
    RANDOM,
    RELATED,
    UNRELATED,
    RowByRow,
    accumulator,
    assert_matches,
    awkward_examples,
    example,
    load,
    take_gradients,
)
from torch import _meta_registrations
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from luthier.errors import InputError
from luthier.generation.engine import Engine
from luthier.generation.jobs import SampledJob, Sampling
from luthier.hardware.devices import find_device
from luthier.kernels import varlen
from luthier.kernels.attention import blockwise_attention
from luthier.kernels.batch import Tree
from luthier.kernels.table import TABLE
from luthier.model.packed_step import lay_out
from luthier.model.runtime import resolve_runtime
from luthier.recipe.schema import BaseModelSpec, Runtime
from luthier.sequences.packs import tree_packs
from luthier.sequences.rows import singly
from luthier.weights.model_spec import read_model_spec

pytestmark = pytest.mark.usefixtures("without_cpu_kernels")


@pytest.fixture
def varlen_calls(monkeypatch):
    monkeypatch.setattr("luthier.kernels.attention.Flash", partial(RowByRow, calls := []))
    return calls


@pytest.mark.parametrize(("most_keys", "branches"), [(10_000, [3, 3]), (400, [1, 2, 1, 2])])
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_branches_are_the_variable_length_kernels_sequences(
    tiny, monkeypatch, varlen_calls, architecture, most_keys, branches
):
    monkeypatch.setattr(varlen, "MOST_KEYS_AT_ONCE", most_keys)
    model, reference, _ = load(tiny(architecture, tie_word_embeddings=True))
    model.use(model.paths._replace(flash=True))
    assert_matches(model, reference, RELATED)
    assert varlen_calls == branches
    for examples in (UNRELATED, awkward_examples()):
        assert_matches(model, reference, examples)


def test_the_memory_efficient_kernel_is_not_given_a_window_that_hides_keys(tiny):
    model, reference, _ = load(tiny("mistral", tie_word_embeddings=True))
    model.use(model.paths._replace(efficient=True))  # Calling it on a CPU would raise.
    assert_matches(model, reference, RELATED)


@pytest.mark.parametrize(("name", "works"), [("flash", True), ("efficient", False)])
def test_the_probe_drops_a_kernel_that_fails_and_keeps_one_that_works(tiny, monkeypatch, varlen_calls, name, works):
    monkeypatch.setitem(TABLE, name, TABLE[name]._replace(applies=lambda _: True))
    model, reference, notices = load(tiny())
    assert getattr(model.paths, name) == works
    assert [notice.startswith(TABLE[name].when_off) for notice in notices] == ([] if works else [True])
    assert_matches(model, reference, awkward_examples())


KERNELS = [varlen.Flash(0.2, None), varlen.Flash(0.2, 50), varlen.Efficient(0.2)]


class MendedMeta(TorchDispatchMode):
    """In older releases of torch, one meta function lacks its operator's argument `out`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        meta = _meta_registrations.meta__efficient_attention_backward
        if operator is torch.ops.aten._efficient_attention_backward.default and "out" not in signature(meta).parameters:
            return meta(*args[:5], *args[6:], **kwargs)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernels_are_called_as_torch_s_own_meta_functions_expect(monkeypatch, kernel):
    monkeypatch.setattr(varlen, "MOST_KEYS_AT_ONCE", 400)
    (pack,) = tree_packs([*UNRELATED, *RELATED], 10_000)
    tree, size = Tree(pack.subtree_ends, pack.positions[0], torch.device("meta")), pack.tokens.size
    inputs = [torch.empty(1, heads, size, 64, device="meta").bfloat16().requires_grad_() for heads in (8, 2, 2)]
    output = varlen.varlen_attention(*inputs, tree, kernel)
    with MendedMeta():
        grads = torch.autograd.grad(output, inputs, torch.empty_like(output))
    assert output.shape == (1, size, 8, 64)
    assert [(each.shape, each.dtype) for each in grads] == [(each.shape, each.dtype) for each in inputs]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.name().removeprefix("aten::"))
        return operator(*args, **kwargs or {})


def operators_on_mps():
    """From the table that torch builds its dispatcher from, since a build for Linux registers no MPS kernels."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {each["func"].partition("(")[0]: each for each in yaml.load(table.read_text(), yaml.CSafeLoader)}

    def has_kernel(entry):
        delegate = entry.get("structured_delegate")
        keys = ", ".join([*entry.get("dispatch", ()), *(entries[delegate].get("dispatch", ()) if delegate else ())])
        return not keys or bool(re.search(r"\bMPS\b|Composite", keys))

    return {name for name, entry in entries.items() if has_kernel(entry)}


@pytest.mark.parametrize("method", ["lora", "full"])
def test_every_operator_of_a_step_and_of_decoding_has_an_mps_kernel(tiny, monkeypatch, method):
    monkeypatch.setattr("luthier.generation.drawing.DRAWS_TOGETHER_ON", ("cpu",))
    model, _, _ = load(
        tiny("gemma2", tie_word_embeddings=True), method
    )  # Its soft cap rules a CPU's own attention out.
    jobs = [SampledJob(item.tokens.tolist(), Sampling(3, 1.0, 0.9, seed=0)) for item in RELATED]
    engine = Engine(model)
    with Operators() as seen:
        run_packs(model, awkward_examples(), 1.0)
        list(engine.in_order(jobs))
    known = operators_on_mps()
    assert "_scaled_dot_product_flash_attention_for_cpu" not in known and len(seen.names) > 40
    assert seen.names - known == set()


def test_scores_in_the_hundreds_are_not_rounded_before_the_softmax():
    torch.manual_seed(0)
    (pack,) = tree_packs(UNRELATED[1:2], 1000)
    query, key, value = (torch.randn(1, 2, pack.tokens.size, 16).bfloat16() for _ in range(3))
    query[..., 0], key[..., 0] = 13, 20
    tree = Tree(pack.subtree_ends, pack.positions[0], torch.device("cpu"))
    found = blockwise_attention(query, key, value, tree, None, 1.0, None, 0.0).transpose(1, 2)
    expected = scaled_dot_product_attention(query.double(), key.double(), value.double(), is_causal=True, scale=1.0)
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("architecture", "major", "floats"), [("gemma3_text", 7, "fp32"), ("gemma3_text", 8, "bf16"), ("llama", 7, "fp16")]
)
def test_gemma_3_gets_fp32_on_a_gpu_without_bf16(tiny, monkeypatch, architecture, major, floats):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 5))
    model_spec = read_model_spec(BaseModelSpec(name=str(tiny(architecture))))
    assert resolve_runtime(Runtime(), model_spec, torch.device("cuda"), notices := []).floats == floats
    assert len(notices) == (floats == "fp32")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU starts")
def test_a_gpu_that_is_listed_but_cannot_start_is_refused_with_the_build_to_install(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(InputError, match=r"cannot run anything on cuda:0 \(.+\)\..*cu126"):
        find_device("cuda")


def test_the_probe_keeps_no_more_activations_than_the_run(tiny, monkeypatch, varlen_calls):
    monkeypatch.setitem(TABLE, "flash", TABLE["flash"]._replace(applies=lambda _: True))
    model, _, notices = load(tiny(), **{"runtime.activation_checkpointing": True})
    assert (len(varlen_calls), notices, model.training) == (4, [], False)  # Each of two layers ran twice.


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its compiled gradients are wrong, which the probe finds")
def test_compiled_blocks_change_nothing_and_serve_every_pack(tiny, monkeypatch):
    traced = []

    def note(graph, inputs):
        traced.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=note))  # The real one takes a minute.
    model, reference, notices = load(tiny(), **{"runtime.compile": True})
    assert (model.paths.compiled, notices) == (True, [])
    assert_matches(model, reference, awkward_examples())
    count = len(traced)
    assert_matches(model, reference, RELATED)
    assert 0 < count == len(traced)


def run_packs(model, examples, scale):
    step = accumulator(model)
    return step.run_packs(step.lay_out(singly(examples)), scale)


class Readbacks(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags) or (
            operator is torch.ops.aten.index.Tensor and all(index.dtype == torch.long for index in args[1])
        ), operator
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_step_reads_nothing_back_from_the_device(tiny, method):
    model, _, _ = load(tiny(), method)
    with Readbacks():
        sums = run_packs(model, awkward_examples(), 1.0)
        with pytest.raises(AssertionError):
            sums[0].item()


def test_packing_ahead_changes_nothing(train, monkeypatch):
    options, laid_out, ahead = {"steps": 14, "stream": True, "set": {"lora.dropout": 0.1}}, [], []
    plain = train(**options)
    monkeypatch.setattr("luthier.training.language_learner.AHEAD_ON", ("cpu",))
    monkeypatch.setattr(
        "luthier.training.language_learner.lay_out", lambda *given: laid_out.append(1) or lay_out(*given)
    )
    run = train(**options, on_event=lambda event: event["event"] == "step" and ahead.append(len(laid_out)))
    assert_same_weights(run.output, plain.output)
    assert ahead == [*range(2, 15), 14]


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
def test_fp32_attention_on_cuda(tiny, architecture, compiled):
    model, reference, notices = load(tiny(architecture, head_dim=32), device="cuda", **{"runtime.compile": compiled})
    assert (model.paths.efficient, model.paths.compiled, notices) == (architecture != "gemma2", compiled, [])
    for examples in (awkward_examples(), RELATED):
        assert_matches(model, reference, examples)


@pytest.mark.gpu
def test_16_bit_steps_on_cuda_never_wait_for_it(tiny):
    model, reference, notices = load(tiny(head_dim=32), device="cuda", **{"runtime.precision": "fp16"})
    assert (model.paths.flash, notices) == (torch.cuda.get_device_capability()[0] >= 8, [])
    for examples in (UNRELATED, RELATED):
        scale = 1 / sum(float(item.weights.sum()) for item in examples)
        run_packs(model, examples, scale)  # Compiling may wait.
        torch.cuda.set_sync_debug_mode("error")
        try:
            sums = run_packs(model, examples, scale)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert sums[0].item() * scale == pytest.approx(plain_loss(reference, examples).item(), rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("most_keys", [10_000, 400])
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_kernels_on_a_tree_equal_plain_products(monkeypatch, kernel, most_keys):
    if isinstance(kernel, varlen.Flash) and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("FlashAttention needs Ampere or later")
    monkeypatch.setattr(varlen, "MOST_KEYS_AT_ONCE", most_keys)
    (pack,) = tree_packs([*UNRELATED, *RELATED, *awkward_examples()], 10_000)
    tree, size = Tree(pack.subtree_ends, pack.positions[0], torch.device("cuda")), pack.tokens.size
    narrow = [torch.randn(1, heads, size, 64, device="cuda").half().requires_grad_() for heads in (8, 2, 2)]
    wide, grad = [each.detach().float().requires_grad_() for each in narrow], torch.randn(1, size, 8, 64, device="cuda")
    ours = varlen.varlen_attention(*narrow, tree, kernel)
    plain = blockwise_attention(*wide, tree, getattr(kernel, "window", None), 0.2, None, 0.0)
    found = [each.float() for each in (ours, *torch.autograd.grad(ours, narrow, grad.half()))]
    torch.testing.assert_close(found, [plain, *torch.autograd.grad(plain, wide, grad)], rtol=0.01, atol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3", "gemma3_text", "phi3", "gpt2"])
def test_flash_attention_gives_plain_transformers_gradients(tiny, architecture):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("FlashAttention needs Ampere or later")
    folder = tiny(architecture, tie_word_embeddings=True)
    model, reference, notices = load(folder, device="cuda", **{"runtime.precision": "fp16"})
    assert (model.paths.flash, notices) == (True, [])
    reference, awkward = reference.float(), awkward_examples()
    same_size = [example(RANDOM.integers(0, 300, size)) for size in (40, 2, 50)]
    for examples in (awkward, UNRELATED, same_size, awkward, RELATED, [*UNRELATED, *RELATED], same_size):
        reference.zero_grad()
        (expected := plain_loss(reference, examples)).backward()
        assert take_gradients(model.train(), examples, tokens=400)["loss"] == pytest.approx(expected.item(), rel=0.005)
        ours, plain = (
            torch.cat([each.grad.flatten() for each in network.parameters() if each.requires_grad])
            for network in (model, reference)
        )
        assert (ours - plain).norm() < 0.03 * plain.norm()
