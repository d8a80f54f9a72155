"""The engine gives what plain Transformers gives, however its rows are batched and whatever they share."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from cli.test_chat import TOKENIZER, greedy
from helpers import plain_model
from tiny import ARCHITECTURES, make_model

from luthier.generation import running
from luthier.generation.constraints import json_grammar
from luthier.generation.jobs import LabelSearch, LabelTree, SampledJob, Sampling
from luthier.generation.target import Target, responder_of
from luthier.kernels import cached_attention
from luthier.model.folding import rounded_without_bias
from luthier.recipe.schema import BaseModelSpec, Runtime

FALLING_BACK = {"lfm2", "bloom"}
WORDS = np.random.default_rng(0).integers(4, 300, 600).tolist()


def responder(folder, **runtime):
    return responder_of(Target(BaseModelSpec(name=str(folder)), Runtime(**{"precision": "fp32"} | runtime)))


def awkward_prompts():
    """Prefixes within prefixes, rows that leave one early, twins, and rows that share nothing."""
    system, examples = WORDS[:40], WORDS[40:70]
    prompts = [system + examples + WORDS[100 + 9 * n : 101 + 10 * n] for n in range(6)]
    prompts += [system + WORDS[200 + 5 * n : 203 + 6 * n] for n in range(4)]
    return [*prompts, system[:20], WORDS[300:301], WORDS[310:335], prompts[0], WORDS[:290]]


def plain_log_probs(network, prompt, answer):
    with torch.no_grad():
        logits = network(input_ids=torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), list(answer)]


def finished(engine, jobs):
    return list(engine.in_order(jobs))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_answers_and_their_log_probs_equal_plain_ones(tiny, architecture, device):
    engine, network = responder(tiny(architecture), device=device).engine, plain_model(tiny(architecture))
    assert len(engine.notices) == (architecture in FALLING_BACK), engine.notices
    engine.batch.most_rows, engine.batch.pass_tokens = 4, 32
    jobs = [SampledJob(prompt, Sampling(2 + 3 * (n % 4))) for n, prompt in enumerate(awkward_prompts())]
    for job in finished(engine, jobs):
        assert job.tokens == greedy(network, job.prompt, job.sampling.max_new_tokens, stops=())
        found = torch.tensor([each.log_prob for each in job.drawn])
        torch.testing.assert_close(found, plain_log_probs(network, job.prompt, job.tokens), atol=2e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"method": "qlora"}, {"set": {"lora.dora": True}}])
def test_an_adapter_answers_as_it_does_in_peft(tiny, train, options):
    run = train(lr=1e-2, **options)
    tuned = responder(run.path)
    network = tuned.target.load().network if options.get("method") else plain_model(tiny(), run.output)
    for job in finished(tuned.engine, [SampledJob(prompt, Sampling(6)) for prompt in awkward_prompts()[:8]]):
        assert job.tokens == greedy(network, job.prompt, 6, stops=())
        assert job.tokens != greedy(plain_model(tiny()), job.prompt, 6, stops=())


def test_a_shared_prefix_is_computed_once_and_stored_once(tiny):
    engine = responder(tiny()).engine
    finished(engine, [SampledJob([*WORDS[:200], 4 + n, 5], Sampling(3)) for n in range(100)])
    assert engine.batch.computed_tokens == 200 + 100 * (2 + 2)
    assert [prefix.store.length for prefix in engine.batch.prefixes.stored] == [200]
    assert engine.batch.store.length < 200


def test_a_row_joins_as_soon_as_another_has_left(tiny):
    engine, order = responder(tiny()).engine, []
    engine.batch.most_rows = 2
    jobs = [SampledJob(WORDS[n : n + 3], Sampling(length)) for n, length in enumerate([20, 2, 2, 2])]
    for job in jobs:
        job.on_update = lambda job: job.finish and order.append(jobs.index(job))
    finished(engine, jobs)
    assert order == [1, 2, 3, 0]


def test_little_memory_makes_smaller_batches_and_the_same_answers(tiny, monkeypatch):
    monkeypatch.setattr(running, "IDLE_PREFIXES", 0)
    engine, network = responder(tiny()).engine, plain_model(tiny())
    engine.batch.cache_tokens = 100
    for job in finished(engine, [SampledJob(prompt, Sampling(5)) for prompt in awkward_prompts()]):
        assert job.tokens == greedy(network, job.prompt, 5, stops=())


def test_a_wrong_engine_is_found_out_and_generate_answers(tiny, monkeypatch, without_cpu_kernels):
    monkeypatch.setattr(cached_attention, "MASKED", 0.0)
    monkeypatch.setattr("luthier.generation.engine.remembered", lambda _, __, compute: compute())
    engine, network = responder(tiny()).engine, plain_model(tiny())
    assert "differ from the plain model's" in engine.notices[0]
    for job in finished(engine, [SampledJob(prompt, Sampling(5)) for prompt in awkward_prompts()]):
        assert job.tokens == greedy(network, job.prompt, 5, stops=())


def test_rows_past_a_change_of_rope_are_answered_as_plain_ones(tiny):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    folder = make_model("dynamic", max_position_embeddings=48, rope_parameters=rope)
    for job in finished(responder(folder).engine, [SampledJob(WORDS[:size], Sampling(1)) for size in (20, 90, 30)]):
        logits = plain_model(folder)(input_ids=torch.tensor([job.prompt])).logits[0, -1].detach()
        assert job.log_prob == pytest.approx(float(logits.log_softmax(-1).max()), abs=1e-4)


def test_a_row_whose_scores_are_not_finite_costs_no_other(tiny):
    engine, network = responder(tiny(tie_word_embeddings=False)).engine, plain_model(tiny(tie_word_embeddings=False))
    engine.model.transformer.get_input_embeddings().weight.data[0] = torch.nan
    engine.batch.most_rows = 3
    prompts = [[7, 8, 9, 10, 11, 12, 0, 5], [9, 0], *(WORDS[n : n + 1 + n % 5] for n in range(8))]
    jobs = finished(engine, [SampledJob(prompt, Sampling(4)) for prompt in prompts])
    assert all("not finite" in job.problem for job in jobs[:2])
    assert [job.tokens for job in jobs[2:]] == [greedy(network, prompt, 4, stops=()) for prompt in prompts[2:]]


@pytest.mark.parametrize(("temperature", "top_p"), [(0.5, 1.0), (0.4, 0.5)])
def test_samples_follow_the_tempered_and_truncated_distribution(tiny, temperature, top_p):
    with torch.no_grad():
        logits = plain_model(tiny())(input_ids=torch.tensor([WORDS[:5]])).logits[0, -1]
    probs, tokens = (logits / temperature).softmax(-1).sort(descending=True)
    probs = probs * (probs.cumsum(0) - probs < top_p)
    expected = dict(zip(tokens.tolist(), (probs / probs.sum()).tolist(), strict=True))
    jobs = [SampledJob(WORDS[:5], Sampling(1, temperature, top_p, seed)) for seed in range(3000)]
    counts = Counter(job.tokens[0] for job in finished(responder(tiny()).engine, jobs))
    assert all(expected[token] > 0 for token in counts)
    assert max(abs(counts[token] / 3000 - share) for token, share in expected.items()) < 0.025


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_seeded_answer_does_not_depend_on_its_neighbours(tiny, fast_path):
    def jobs():
        return [SampledJob(prompt, Sampling(8, 1.0, seed=n)) for n, prompt in enumerate(awkward_prompts()[:6])]

    alone = [finished(responder(tiny()).engine, [job])[0].tokens for job in jobs()[:3]]
    assert [job.tokens for job in finished(responder(tiny(), fast_path=fast_path).engine, jobs())][:3] == alone


def test_a_stop_string_ends_the_answer_and_none_of_it_is_streamed(tiny):
    whole, shown = TOKENIZER.decode(greedy(plain_model(tiny()), WORDS[:9], 30, stops=())), []
    stop = next(whole[at : at + 3] for at in range(6, 30) if whole[at : at + 3].isascii())
    job = SampledJob(WORDS[:9], Sampling(30, stop_strings=[stop]), TOKENIZER.decode)
    job.on_update = lambda _: shown.append(job.text)
    finished(responder(tiny()).engine, [job])
    assert (job.text, job.finish) == (whole.partition(stop)[0], "stop")
    assert all(job.text.startswith(text) for text in shown)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "lfm2"])
def test_the_label_is_the_most_probable_of_all(tiny, architecture):
    labels = [(*middle, 3) for size in (1, 2) for middle in itertools.product((10, 20, 30), repeat=size)]
    labels = [(40, 41, 42, 3), (40, 41, 43, 44, 3), *labels[1:]]
    network, tree = plain_model(tiny(architecture)), LabelTree(labels)
    jobs = [LabelSearch(prompt, Sampling(), str, tree) for prompt in awkward_prompts()[:12]]
    for job in finished(responder(tiny(architecture)).engine, jobs):
        scores = {label: float(plain_log_probs(network, job.prompt, label).sum()) for label in labels}
        assert tuple(job.tokens) == max(scores, key=scores.get)
        assert job.log_prob == pytest.approx(max(scores.values()), abs=1e-3)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_random_model_is_held_to_a_schema(tiny, temperature):
    fields = {"colour": {"enum": ["red", "blue"]}, "sure": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    model, grammar = responder(tiny()), json_grammar(schema)
    jobs = [
        model.free_job(prompt, Sampling(400, temperature, seed=1), model.grammars.constraint(grammar))
        for prompt in awkward_prompts()[:4]
    ]
    for job in finished(model.engine, jobs):
        answer = json.loads(job.text)
        assert (answer["colour"] in ("red", "blue"), type(answer["sure"]), len(answer)) == (True, bool, 2)


def test_folding_in_bf16_keeps_an_update_that_plain_rounding_loses():
    generator = torch.Generator().manual_seed(0)
    base = (torch.rand(512, 512, generator=generator) + 1).bfloat16().float() * torch.tensor([1, -1]).repeat(256)
    update = 1e-3 * torch.randn(512, 512, generator=generator).sign()

    def kept(merged):
        return float(((merged.float() - base) * update).sum() / update.square().sum())

    assert kept((base + update).bfloat16()) < 0.01
    assert kept(rounded_without_bias(base + update)) == pytest.approx(1, abs=0.03)
    assert torch.equal(rounded_without_bias(base).float(), base)
