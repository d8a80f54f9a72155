"""Decoding as it is done on an accelerator, driven on a CPU: its memory, its operations and its waits."""

import math
from collections import Counter, deque

import pytest
import torch
from cli.test_chat import greedy
from generation.test_engine import WORDS, awkward_prompts, finished, responder
from helpers import plain_model
from torch.overrides import TorchFunctionMode

from luthier.generation import drawing, running
from luthier.generation import engine as engine_module
from luthier.generation.drawing import hand_out
from luthier.generation.jobs import InLabelTree, LabelSearch, LabelTree, SampledJob, Sampling
from luthier.kernels import cached_attention, layers

pytestmark = pytest.mark.usefixtures("without_cpu_kernels")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(running.LONGEST_OWN_PROMPT, "cpu", running.LONGEST_OWN_PROMPT["cuda"])
    monkeypatch.setattr(drawing, "DRAWS_TOGETHER_ON", ("cpu",))
    monkeypatch.setattr(running, "CPU_TOKENS", math.inf)


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})

    @property
    def reads(self):
        return sum(self.counts[name] for name in ("tolist", "item", "cpu", "__int__", "__float__", "__bool__"))


LABELS = LabelTree([(a, b, c, d) for a in (5, 6) for b in (7, 8) for c in (9, 10) for d in (11, 12)])
JOBS = {
    "greedy": lambda prompt: SampledJob(prompt, Sampling(50)),
    "sampled": lambda prompt: SampledJob(prompt, Sampling(50, 1.0, 0.9, seed=0)),
    "penalized": lambda prompt: SampledJob(prompt, Sampling(50, alternatives=3, frequency_penalty=1.0)),
    "constrained": lambda prompt: SampledJob(prompt, Sampling(4), str, InLabelTree(LABELS)),
    "searched": lambda prompt: LabelSearch(prompt, Sampling(50), str, LABELS),
}


@pytest.mark.parametrize("kind", JOBS)
def test_a_step_s_operations_and_reads_do_not_grow_with_its_rows(tiny, as_on_a_gpu, kind):
    def one_step(rows):
        engine = responder(tiny()).engine
        engine.batch.pass_tokens = 8192
        for row in range(rows):
            engine.add(JOBS[kind](WORDS[row : row + 290]))
        engine.step()
        with Calls() as calls:
            engine.step()
        assert len(engine.batch.rows) == rows
        return calls

    few, many = one_step(4), one_step(16)
    assert few.counts == many.counts
    assert many.reads == 1


@pytest.mark.parametrize(
    "limits",
    [
        {"top_p": 0.8},
        {"top_p": 0.9, "top_k": 5},
        {"top_p": 0.99, "min_p": 0.2},
        {"top_p": 0.0},
        {"top_p": 0.9, "logit_bias": {5: 6.0, 9: -9.0}, "alternatives": 2},
    ],
)
def test_rows_that_draw_together_get_the_tokens_that_each_would_draw(monkeypatch, limits):
    logits = 3 * torch.randn(200, 500, generator=torch.Generator().manual_seed(0))

    def drawn():
        jobs = [SampledJob([1], Sampling(1, 0.5 * (row % 4), seed=row, **limits)) for row in range(len(logits))]
        for job in jobs[::3]:
            job.constraint = InLabelTree(LABELS)
        hand_out(jobs, logits)
        return [job.drawn for job in jobs]

    alone = drawn()
    monkeypatch.setattr(drawing, "DRAWS_TOGETHER_ON", ("cpu",))
    assert drawn() == alone


def test_tokens_that_are_drawn_together_follow_their_probabilities(as_on_a_gpu):
    shares = torch.tensor([0.1, 0.6, 0.0, 0.3])
    jobs = [SampledJob([1], Sampling(1, 1.0, seed=row)) for row in range(3000)]
    hand_out(jobs, shares.log().expand(len(jobs), -1))
    found = torch.tensor([job.tokens[0] for job in jobs]).bincount(minlength=4) / len(jobs)
    torch.testing.assert_close(found, shares, atol=0.025, rtol=0)


@pytest.fixture
def score_counts(monkeypatch):
    counts, part = [], cached_attention._part

    def counting(queries, keys, *others):
        counts.append(queries.shape[:-1].numel() * keys.shape[2])
        return part(queries, keys, *others)

    monkeypatch.setattr(cached_attention, "_part", counting)
    return counts


def test_long_prompts_are_read_in_parts_of_bounded_memory(tiny, as_on_a_gpu, score_counts):
    engine, network = responder(tiny()).engine, plain_model(tiny())
    engine.batch.most_scores = 100_000
    prompts = [WORDS[:400], WORDS[200:590], WORDS[7:12], [*WORDS[:300], 9]]
    for job in finished(engine, [SampledJob(prompt, Sampling(4)) for prompt in prompts]):
        assert job.tokens == greedy(network, job.prompt, 4, stops=())
    assert 50_000 < max(score_counts) <= 120_000


def test_out_of_memory_the_batch_shrinks_and_no_answer_changes(tiny, as_on_a_gpu, monkeypatch):
    engine, network, part = responder(tiny()).engine, plain_model(tiny()), cached_attention._part
    most_rows = [3]

    def within_memory(queries, *others):
        if len(queries) > most_rows[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return part(queries, *others)

    monkeypatch.setattr(cached_attention, "_part", within_memory)
    for job in finished(engine, [SampledJob(prompt, Sampling(5)) for prompt in awkward_prompts()]):
        assert job.tokens == greedy(network, job.prompt, 5, stops=())
    assert engine.batch.most_rows <= 3
    most_rows[0] = 0
    with pytest.raises(torch.OutOfMemoryError):
        finished(engine, [SampledJob(WORDS[:5], Sampling(5))])


def test_the_cache_is_sized_by_the_memory_in_use_and_not_by_an_earlier_peak(tiny, monkeypatch):
    model = responder(tiny(), memory_gb=20).engine.model
    monkeypatch.setattr(model, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 20e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 10e9)
    assert running.cache_tokens(model) * model.model_spec.cached_per_token * 4 == pytest.approx(3e9, rel=1e-3)


def test_the_plain_way_batches_rows_with_other_limits(tiny):
    model, network = responder(tiny()).engine.model, plain_model(tiny())
    jobs = [SampledJob(WORDS[n : 5 + 2 * n], Sampling(2 + n)) for n in range(6)]
    with torch.no_grad():
        engine_module.answer_plainly(model, waiting := deque(jobs))
    assert not waiting
    assert [job.tokens for job in jobs] == [greedy(network, job.prompt, 2 + n, stops=()) for n, job in enumerate(jobs)]


def test_a_4_bit_model_decodes_through_bitsandbytes_own_product(train, monkeypatch):
    engine = responder(train(lr=1e-2, method="qlora").path).engine
    expected = finished(engine, [SampledJob(WORDS[:20], Sampling(6))])[0]
    monkeypatch.setattr(layers, "HAS_4_BIT_PRODUCTS", ("cpu",))
    monkeypatch.delattr(layers, "dense_weight")
    found = finished(engine, [SampledJob(WORDS[:20], Sampling(6))])[0]
    assert (found.tokens, found.log_prob) == (expected.tokens, pytest.approx(expected.log_prob, abs=1e-3))


def test_scores_in_the_hundreds_are_not_rounded_before_the_softmax():
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(1, 2, size, 16).bfloat16() for size in (4, 40, 40))
    queries[..., 0], keys[..., 0] = 13, 20
    expected = (queries.double() @ keys.double().mT).softmax(-1) @ values.double()
    found = cached_attention._part(queries, keys, values, None, 1e6)[0]  # With a cap, a CPU takes a GPU's way.
    assert (found - expected).norm() < 0.01 * expected.norm()
