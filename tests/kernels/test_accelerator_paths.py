"""What is built for GPUs, as far as a CPU can run it. The tests marked gpu run the real kernels."""

import inspect
import threading
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, plain_loss
from hypothesis import given
from hypothesis import strategies as st
from sequences.test_packs import STEPS
from steps import accumulator, assert_matches, awkward_examples, example, example_losses, load
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode

from luthier.kernels import flex
from luthier.kernels.table import TABLE
from luthier.kernels.tree import Tree
from luthier.model.work import lay_out
from luthier.sequences.group import singly
from luthier.sequences.packs import tree_packs
from luthier.training import prefetch

RANDOM = np.random.default_rng(0)
UNRELATED = [example([1, row, *RANDOM.integers(0, 300, size)]) for row, size in enumerate((150, 40, 200))]
RELATED = [example([*UNRELATED[2].tokens, *RANDOM.integers(0, 300, size)], 190) for size in (100, 3, 70)]


@given(STEPS, st.integers(1, 5), st.none() | st.integers(1, 6))
def test_flex_skips_only_hidden_tiles_and_unmasks_only_visible_ones(monkeypatch, examples, tile, window):
    monkeypatch.setattr(flex, "TILE", tile)
    (pack,) = tree_packs(examples, 1000)
    ends, depth, reach = flex.padded_tree(Tree(pack.subtree_ends, pack.positions[0], torch.device("cpu")), window)
    slots = np.arange(len(ends))
    visible = (slots <= slots[:, None]) & (slots[:, None] < ends) & (depth[:, None] - depth < (window or 99))
    by_tile = visible.reshape(len(slots) // tile, tile, -1, tile)
    masked, whole = flex.tiles(ends, depth, reach)
    assert (whole == by_tile.all((1, 3)) & ~np.eye(len(whole), dtype=bool)).all()
    assert (masked | whole)[by_tile.any((1, 3))].all()
    assert visible.diagonal().all()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_the_tree_mask_through_flex_attention(tiny, monkeypatch, architecture):
    model, reference, _ = load(tiny(architecture, tie_word_embeddings=True))
    model.use(model.paths._replace(flex=True))
    monkeypatch.delattr(Tree, "blocks")
    examples = [*awkward_examples(), *RELATED]
    with torch.no_grad():
        expected = [plain_loss(reference, [item]).item() for item in examples]
    assert example_losses(model, examples) == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def varlen_calls(monkeypatch):
    """The kernel exists only on CUDA. This does what its documentation says, and takes only its arguments."""
    signature, calls = inspect.signature(varlen.varlen_attn), []

    def row_by_row(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        edges, (before, after), outputs = given["cu_seq_q"], given["window_size"], []
        assert (edges.dtype, given["max_q"], after) == (torch.int32, edges.diff().max(), 0)
        for row in zip(*(given[name].split(edges.diff().tolist()) for name in ("query", "key", "value")), strict=True):
            mask = torch.ones(len(row[0]), len(row[0]), dtype=torch.bool).tril().triu(-before if before >= 0 else -999)
            output = torch.nn.functional.scaled_dot_product_attention(
                *(each.transpose(0, 1) for each in row), mask, scale=given["scale"], enable_gqa=given["enable_gqa"]
            )
            outputs.append(output.transpose(0, 1))
        calls.append(len(outputs))
        return torch.cat(outputs)

    monkeypatch.setattr(varlen, "varlen_attn", row_by_row)
    return calls


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_rows_that_share_nothing_go_to_the_variable_length_kernel(tiny, varlen_calls, architecture):
    model, reference, _ = load(tiny(architecture, tie_word_embeddings=True))
    model.use(model.paths._replace(varlen=True))
    assert_matches(model, reference, RELATED)
    assert not varlen_calls
    assert_matches(model, reference, UNRELATED)
    assert varlen_calls == [3, 3]


def test_the_probe_drops_a_kernel_that_fails_and_keeps_one_that_works(tiny, monkeypatch, varlen_calls):
    for name in ("flex", "varlen"):
        monkeypatch.setitem(TABLE, name, TABLE[name]._replace(applies=lambda _: True))
    model, reference, notices = load(tiny())
    assert (model.paths.flex, model.paths.varlen, len(notices)) == (False, True, 1)
    assert "FlexAttention is off" in notices[0]
    assert_matches(model, reference, awkward_examples())


def test_compiled_blocks_change_nothing_and_serve_every_pack(tiny, monkeypatch):
    graphs = []

    def note(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=note))  # The real one takes a minute.
    model, reference, notices = load(tiny(), **{"runtime.compile": True})
    assert (model.paths.compiled, notices) == (True, [])
    assert_matches(model, reference, awkward_examples())
    count = len(graphs)
    assert_matches(model, reference, RELATED)
    assert 0 < count == len(graphs)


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
    options, threads = {"steps": 14, "stream": True, "set": {"lora.dropout": 0.1}}, set()
    plain = train(**options)
    monkeypatch.setattr(prefetch, "AHEAD_ON", ("cpu",))
    monkeypatch.setattr(
        "luthier.training.step.lay_out", lambda *given: threads.add(threading.current_thread()) or lay_out(*given)
    )
    assert_same_weights(train(**options).output, plain.output)
    assert [thread.is_alive() for thread in threads] == [False]


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
def test_flex_attention_on_cuda(tiny, architecture, compiled):
    model, reference, notices = load(tiny(architecture, head_dim=32), device="cuda", **{"runtime.compile": compiled})
    assert (model.paths.flex, model.paths.compiled, notices) == (True, compiled, [])
    for examples in (awkward_examples(), RELATED):
        assert_matches(model, reference, examples)


@pytest.mark.gpu
def test_16_bit_steps_on_cuda_never_wait_for_it(tiny):
    model, reference, notices = load(tiny(head_dim=32), device="cuda", **{"runtime.precision": "fp16"})
    assert (model.paths.varlen, notices) == (torch.cuda.get_device_capability()[0] >= 8, [])
    for examples in (UNRELATED, RELATED):
        scale = 1 / sum(float(item.weights.sum()) for item in examples)
        run_packs(model, examples, scale)  # Compiling may wait.
        torch.cuda.set_sync_debug_mode("error")
        try:
            sums = run_packs(model, examples, scale)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert sums[0].item() * scale == pytest.approx(plain_loss(reference, examples).item(), rel=0.01)
