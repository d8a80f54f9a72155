from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, losses, plain_logits, plain_loss, plain_model
from steps import accumulator, awkward_examples, load, take_gradients
from tiny import make_model, make_tokenizer

import luthier
from luthier import InputError
from luthier.objectives import distillation
from luthier.objectives.distillation import Distillation
from luthier.objectives.distillation.cache import TeacherCache, top_and_rest
from luthier.objectives.distillation.loss import coarse_divergence
from luthier.recipe.loading import load_recipe
from luthier.recipe.resolved import ResolvedTeacher, resolve, resolve_data
from luthier.sequences.rows import singly

KINDS = ["forward", "reverse", "js"]


def divergence(p, q, kind):
    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    return {"forward": kl(p, q), "reverse": kl(q, p), "js": (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2}[kind]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sizes", [(320, 352), (352, 320)])
def test_loss_and_gradients_equal_the_formula(tiny, monkeypatch, kind, sizes):
    monkeypatch.setattr("luthier.objectives.distillation.loss.CACHED_LOGITS", 7 * 320)
    student, reference, _ = load(
        tiny(vocab_size=sizes[0], tie_word_embeddings=True), "full", **{"runtime.pack_tokens": 40}
    )
    folder, examples = tiny("gemma2", vocab_size=sizes[1]), awkward_examples()
    teacher, plain_teacher, kl = load(folder, "full")[0], plain_model(folder).requires_grad_(False), 0
    for item in examples:
        p, q = ((plain_logits(each, item)[:, :320] / 3).softmax(-1) for each in (plain_teacher, reference))
        kl = kl + divergence(p, q, kind) @ torch.tensor(item.weights[1:]) / sum(each.weights.sum() for each in examples)
    cross_entropy = plain_loss(reference, examples)
    loss = 0.7 * 9 * kl + 0.3 * cross_entropy
    loss.backward()
    objective = Distillation(
        ResolvedTeacher(name=folder, alpha=0.7, temperature=3, divergence=kind), teacher.model_spec, 320, teacher
    )
    stats = take_gradients(student, examples, objective)
    assert [stats[name] for name in objective.terms] == pytest.approx(
        [loss.item(), kl.item(), cross_entropy.item()], rel=1e-4
    )
    for ours, theirs in zip(student.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=2e-5)


DYNAMIC_ROPE = {
    "max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
}


@pytest.mark.parametrize(("config", "most_tokens"), [({}, 60), ({}, 3072), (DYNAMIC_ROPE, 3072)])
def test_a_teacher_reads_packs_together_unless_that_would_change_them(tmp_path, monkeypatch, config, most_tokens):
    monkeypatch.setattr(distillation.loss, "TOKENS_PER_PASS", most_tokens)
    teacher = load(make_model(tmp_path / "teacher", **config), "full", **{"runtime.pack_tokens": 20})[0]
    batches = accumulator(teacher).lay_out(singly(awkward_examples())).batches
    with torch.no_grad():
        apart = [teacher.head_inputs(batch)[0] for batch in batches]
    sizes = []
    teacher.transformer.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    torch.testing.assert_close(list(distillation.loss._head_inputs(teacher, batches)), apart, rtol=1e-4, atol=1e-5)
    assert (len(sizes) == len(batches)) == bool(config)
    assert max(sizes) <= max(most_tokens, *(batch.tokens.numel() for batch in batches))


@pytest.mark.parametrize("kind", KINDS)
def test_the_cached_divergence_counts_the_rest_as_one_token(kind):
    teacher, logits = torch.randn(2, 5, 30, generator=torch.Generator().manual_seed(0))
    tokens, stored = top_and_rest(teacher, 1.0, 4)
    values, grad = coarse_divergence(tokens, stored, logits, kind, 1.0)
    tops = [each.softmax(-1).gather(-1, tokens) for each in (teacher, logits.requires_grad_())]
    expected = divergence(*(torch.cat([top, 1 - top.sum(-1, keepdim=True)], -1) for top in tops), kind)
    torch.testing.assert_close((values, grad), (expected, *torch.autograd.grad(expected.sum(), logits)))


def test_a_large_vocabulary_fits_300_bytes_a_token(tiny, tmp_path):
    folder, examples = tiny(vocab_size=152_000), awkward_examples()
    TeacherCache(tmp_path / "c", 64, 152_000, 1.0).add(load(folder, "full")[0], examples[1:])
    tokens, _ = TeacherCache(tmp_path / "c", 64, 152_000, 1.0).look_up(examples, np.array([3]), np.array([12]))
    assert set(tokens[0]) == set(plain_logits(plain_model(folder), examples[3])[11].topk(64).indices.tolist())
    assert sum(path.stat().st_size for path in (tmp_path / "c").iterdir()) <= 300 * sum(
        len(each.trained) for each in examples[1:]
    )


def test_the_cache_is_filled_once_and_resumes(train, crashed, tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "EXAMPLES_PER_SEGMENT", 8)
    options = {"teacher": make_model(tmp_path / "teacher", seed=7), "steps": 12, "eval_rows": 4}
    exact, whole = train(**options), {"set": {"teacher.cache_top_k": 320}}
    assert {"kl", "teacher_agreement"} <= exact.result["after"].keys()
    run = luthier.resume(crashed(at={"name": "Caching the teacher: 16 examples done"}, **options, **whole))
    assert losses(run) == pytest.approx(losses(exact), rel=2e-3)
    assert len(list(Path(run.events("teacher_cache")[0]["path"]).glob("*.index"))) == 5
    assert 0.05 < train(**options, set={"teacher.cache_top_k": 16}).events("teacher_cache")[0]["covered_mass"] < 0.9
    monkeypatch.setattr(distillation, "build_frozen", lambda *_, **__: pytest.fail("the teacher was loaded again"))
    assert_same_weights(train(**options, **whole).output, run.output)


def test_a_finished_run_teaches_a_streamed_student_across_a_crash(train, crashed):
    options = {
        "teacher": train(steps=20, lr=1e-2, method="qlora").path,
        "alpha": 1,
        "steps": 12,
        "lr": 1e-2,
        "stream": True,
    }
    options |= {"eval_rows": 4, "save_every": 5}
    run = train(**options)
    assert run.result["after"]["kl"] < 0.6 * run.result["before"]["kl"]
    assert_same_weights(luthier.resume(crashed(at={"event": "step", "step": 7}, **options)).output, run.output)


def test_other_tokens_are_refused_where_they_cannot_be_lined_up(train, tmp_path):
    teacher = make_model(tmp_path / "teacher", tokenizer=make_tokenizer(words="quite other words quite other"))
    with pytest.raises(InputError, match=r"(?s)Token \d+ is .* for the student and .*--unlabelled"):
        train([{"input_ids": [5, 6, 300]}] * 4, teacher=teacher)
    with pytest.raises(InputError, match="cannot be cached"):
        train(teacher=teacher, set={"teacher.cache_top_k": 8})


@pytest.mark.parametrize("on_policy", [False, True])
def test_a_teacher_s_edition_sets_its_defaults(inspect, tiny, data, on_policy):
    said = [inspect(data, teacher=tiny(), on_policy=on_policy, set={"defaults": each})["teacher"] for each in (1, 2)]
    assert [each[-1] for each in said] == ["1" if on_policy else "2", "1"]
    assert ("reverse KL" in said[1]) == on_policy


def test_on_policy_gets_a_fifth_of_the_plain_rate_even_on_labels(tiny):
    recipe = load_recipe({"data": "rows.csv", "teacher": {"name": str(tiny()), "on_policy": True}})
    optimizer = resolve(recipe, resolve_data(recipe.data, 512), 576, 260, "labels").optimizer
    assert (optimizer.lr, optimizer.lora_plus) == (2e-4, 1)


def test_on_policy_loss_is_the_reverse_kl_on_the_student_s_own_answers(train, crashed, tiny, tmp_path, monkeypatch):
    seen, answered = [], distillation.answered
    monkeypatch.setattr(distillation, "answered", lambda *given: seen.append(answered(*given)) or seen[-1])
    folder = make_model(tmp_path / "teacher", seed=7)
    options = {"teacher": folder, "on_policy": True, "samples": 2, "max_new_tokens": 5, "lr": 0.01, "save_every": 2}
    run, total = train(**options, eval_rows=4), 0
    for item in seen[:8]:
        p, q = (plain_logits(plain_model(each), item).softmax(-1) for each in (folder, tiny()))
        total += divergence(p, q, "reverse") @ torch.tensor(item.weights[1:])
    first = run.events("step")[0]
    assert first["loss"] == pytest.approx(total.item() / first["trained_tokens"], rel=1e-4)
    assert first["answer_tokens"] * 8 == first["trained_tokens"]
    resumed = luthier.resume(crashed(at={"event": "step", "step": 3}, eval_rows=4, **options))
    assert_same_weights(resumed.output, run.output)
