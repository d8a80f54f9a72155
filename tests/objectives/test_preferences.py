"""The four preference objectives against their formulas, in plain Transformers with two passes and two models."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, losses, notices, plain_logits, plain_model, write_jsonl
from steps import accumulate, accumulator, load, previewed
from torch.nn.functional import logsigmoid

import luthier
from luthier.objectives.base import preference as reference_module
from luthier.objectives.kto import Kto
from luthier.objectives.simpo import Simpo
from luthier.recipe.loading import load_recipe
from luthier.recipe.resolved import ResolvedLoss
from luthier.sequences.rows import Group
from luthier.training.plan import plan_data

OBJECTIVES = ["dpo", "kto", "orpo", "simpo"]
PLAIN_STEPS = {"optimizer": {"schedule": "constant", "max_grad_norm": 0, "eps": 1.0}}
"""With so large an epsilon, an update is nearly the gradient itself, whose size therefore counts."""


def rows(count=20):
    return [
        {"prompt": f"What is {n}?", "chosen": "blue sky" + " yes" * (n % 3), "rejected": "red sea" + " no" * (n % 4)}
        for n in range(count)
    ]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "pairs.jsonl", rows())


def log_probs(network, examples):
    def of(item):
        scores = plain_logits(network, item).log_softmax(-1)
        return scores[range(len(scores)), item.tokens[1:].tolist()] @ torch.tensor(item.weights[1:])

    return torch.stack(list(map(of, examples)))


def formula(objective, settings, network, start, examples, mismatched=()):
    ours, lengths = log_probs(network, examples), torch.tensor([each.weights.sum() for each in examples])
    shifts, beta = ours - log_probs(start, examples).detach(), settings.get("beta", 2 if objective == "simpo" else 0.1)
    (chosen, rejected), doubt = (ours / lengths).view(-1, 2).unbind(1), settings.get("label_smoothing", 0)
    supervised = settings.get("supervised", objective == "orpo") * -ours[::2].sum() / lengths[::2].sum()
    if objective == "kto":
        baseline = (log_probs(network, mismatched) - log_probs(start, mismatched)).mean().clamp(min=0).detach()
        good = settings.get("good_weight", 1) * (1 - torch.sigmoid(beta * (shifts[::2] - baseline)))
        return torch.cat([good, 1 - torch.sigmoid(beta * (baseline - shifts[1::2]))]).mean(), float(baseline)
    if objective == "orpo":
        odds = [each.exp() / (1 - each.exp()) for each in (chosen, rejected)]
        return supervised - beta * logsigmoid((odds[0] / odds[1]).log()).mean(), 0
    if settings.get("variant") == "ipo":
        lead = (shifts / lengths)[::2] - (shifts / lengths)[1::2]
        return supervised + (lead - 1 / (2 * beta)).square().mean(), 0
    margins = beta * (chosen - rejected) - 0.5 if objective == "simpo" else beta * (shifts[::2] - shifts[1::2])
    return supervised - ((1 - doubt) * logsigmoid(margins) + doubt * logsigmoid(-margins)).mean(), 0


CASES = {
    "dpo": ("dpo", {}),
    "smoothed dpo with a supervised term": ("dpo", {"beta": 0.3, "label_smoothing": 0.2, "supervised": 0.5}),
    "ipo": ("dpo", {"variant": "ipo", "beta": 0.5}),
    "kto": ("kto", {"good_weight": 4.0}),
    "orpo": ("orpo", {"beta": 0.5}),
    "simpo": ("simpo", {}),
}


@pytest.mark.parametrize("runtime", [{}, {"pack_tokens": 1}, {"fast_path": False}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_losses_and_weights_follow_the_formula_however_a_step_is_cut(train, inspect, tiny, data, case, runtime):
    objective, settings = CASES[case]
    options = {"objective": objective, "method": "full", "order": "file", "batch_size": 5, "lr": 0.05}
    run = train(data, **options, set={"loss": settings, "runtime": runtime, **PLAIN_STEPS})
    examples, network, start = previewed(inspect(data, objective=objective)), plain_model(tiny()), plain_model(tiny())
    (plan,) = plan_data(run.recipe, lambda _: None)
    optimizer, expected, baselines = torch.optim.AdamW(network.parameters(), 0.05, eps=1.0, weight_decay=0), [], []
    for first in range(0, 40, 10):
        step = examples[first : first + 10]
        others = [plan.objective._mismatched(Group((each,))) for each in step[::2]] if objective == "kto" else []
        loss, baseline = formula(objective, settings, network, start, step, others)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
        baselines.append(baseline)
    assert losses(run) == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert objective != "kto" or max(baselines) > 0.1, "the baseline must count, or this proves nothing about it"
    torch.testing.assert_close(plain_model(run.output).state_dict(), network.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("architecture", ["llama", "granite", "gemma2"])
def test_an_adapter_s_gradients_follow_the_formula(inspect, tiny, data, architecture):
    model, plain, _ = load(tiny(architecture))
    model.chunk_rows, examples = 7, previewed(inspect(data, objective="simpo", model=tiny(architecture)))[:12]
    step = accumulator(model.train(), Simpo(ResolvedLoss(beta=2, supervised=0)))
    terms, _ = accumulate(step, [Group(tuple(examples[at : at + 2])) for at in range(0, 12, 2)])
    expected, _ = formula("simpo", {}, plain, plain, examples)
    expected.backward()
    assert terms["loss"] == pytest.approx(expected.item(), rel=1e-5)
    theirs = {name: each.grad for name, each in plain.named_parameters() if each.requires_grad}
    torch.testing.assert_close(
        {name: each.grad for name, each in model.trainable().items()}, theirs, rtol=1e-3, atol=2e-6
    )


def test_kto_s_baseline_puts_another_row_s_answer_after_a_prompt(tiny, data):
    (plan,) = plan_data(load_recipe(None, {"data": data, "model": tiny(), "objective": "kto"}), lambda _: None)
    assert isinstance(plan.objective, Kto)
    answers = {row[side] + "<|im_end|>" for row in rows() for side in ("chosen", "rejected")}
    for group in plan.corpus.in_file_order:
        own, other, decode = group.examples[0], plan.objective._mismatched(group), plan.model_spec.vocabulary.decode
        assert decode(other.tokens[: other.trained[0]]) == decode(own.tokens[: own.trained[0]])
        assert decode(other.tokens[other.trained]) in answers


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.parametrize("rank", [16, 4], ids=["continued", "stacked"])
def test_the_reference_includes_an_earlier_adapter(train, data, method, rank):
    stages = [{"optimizer": {"lr": 1e-2}}, {"objective": "dpo", "lora": {"rank": rank}, "optimizer": {"lr": 1e-3}}]
    run = train(data, method=method, steps=3, set={"stages": stages})
    first, *_, last = losses(run)[3:]
    assert (first, run.events("step")[3]["accuracy"]) == (pytest.approx(math.log(2), abs=1e-5), 0.5)
    assert last < first


@pytest.fixture
def scored(monkeypatch):
    """How many answers the reference has scored."""
    counts, score = [], reference_module.Reference.score

    def counting(reference, *given):
        known = len(reference.known)
        score(reference, *given)
        counts.append(len(reference.known) - known)

    monkeypatch.setattr(reference_module.Reference, "score", counting)
    return counts


def test_the_reference_scores_each_answer_once_and_notices_damage(train, data, scored, monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))
    first = train(data, objective="dpo", epochs=2, eval_rows=4)
    train(data, objective="dpo", epochs=1, lr=1e-2, beta=0.5)
    assert sum(scored) == 40
    (segment,) = tmp_path.glob("cache/references/*/*.scores")
    segment.write_bytes(segment.read_bytes()[:-1] + b"\x00")
    again = train(data, objective="dpo", epochs=2, eval_rows=4)
    assert (sum(scored), "was damaged" in notices(again)) == (80, True)
    assert_same_weights(first.output, again.output)
    assert losses(train(data, objective="dpo", start_from=first.path))[0] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(("objective", "method"), [("dpo", "lora"), ("kto", "full"), ("orpo", "lora")])
def test_a_run_resumes_exactly_even_without_its_cache(train, crashed, data, objective, method, monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))
    options = {"objective": objective, "method": method, "steps": 8, "save_every": 3, "eval_rows": 4, "lr": 3e-3}
    whole, broken = train(data, **options), crashed(data, at={"event": "step", "step": 5}, **options)
    shutil.rmtree(tmp_path / "cache")
    luthier.resume(broken)
    assert_same_weights(whole.output, broken.output)
    assert broken.result["task"] == whole.result["task"]


@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_give_the_result_of_one(train, data, shard, monkeypatch, tmp_path):
    stages = [{"objective": name, "loss": {"good_weight": 4} if name == "kto" else {}} for name in OBJECTIVES]
    options = {"steps": 4, "batch_size": 5, "eval_rows": 4, "lr": 3e-3}
    options["set"] = {"stages": stages, "runtime.pack_tokens": 60, "optimizer.eps": 1e-4}
    two = train(data, devices=2, shard=shard, **options)
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))
    one = train(data, **options)
    assert losses(two) == pytest.approx(losses(one), rel=1e-3)
    assert two.result["task"]["after"] == one.result["task"]["after"]


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_verdict_is_preference_accuracy_as_plain_transformers_finds_it(train, inspect, tiny, objective):
    held_out = write_jsonl("held.jsonl", rows(50)[20:])
    run = train(objective=objective, eval_data=held_out, eval_rows=None, steps=12, lr=3e-3, source=rows())
    examples = previewed(inspect(held_out, objective=objective))
    lengths = torch.tensor([each.weights.sum() for each in examples])
    before, after = (log_probs(plain_model(tiny(), adapter), examples) for adapter in (None, run.output))

    def accuracy(rewards):
        return ((rewards[::2] - rewards[1::2]).sign().mean().item() + 1) / 2

    task = run.result["task"]
    assert (task["kind"], task["rows"]) == ("preference", 30)
    assert task["after"] == pytest.approx(accuracy(after / lengths))
    assert task["chosen_gained_more"] == pytest.approx(accuracy(after - before))
    assert task["before"] == pytest.approx(accuracy(before / lengths))
    assert run.result["baselines"][0]["score"] == pytest.approx(accuracy(lengths))
    assert task["after"] > 0.9
    assert {"margin", "accuracy"} <= set(run.events("step")[0]) & set(run.result["after"])
    assert "Preference accuracy" in (run.path / "report.html").read_text()
    for report in (luthier.evaluate(run), luthier.evaluate(run, held_out)):
        assert (report["task"]["after"], report["task"]["before"]) == (task["after"], task["before"])


def test_the_verdict_warns_of_collapse_and_tells_a_backward_run(train, cli):
    swapped = write_jsonl(
        "swapped.jsonl", [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows(40)[20:]]
    )
    run = train(rows(), objective="dpo", eval_data=swapped, eval_rows=None, steps=20, lr=1e-2)
    assert run.result["task"]["after"] < 0.1
    assert run.result["verdict"]["outcome"] in ("worse", "broken")
    assert any("probability has collapsed" in reason for reason in run.result["verdict"]["reasons"])
    status, out, _ = cli("eval", run.path)
    assert (status, "Picking the longer answer" in out) == (0, True)


def test_a_later_stage_is_judged_against_its_own_start_and_compares_and_exports(train, data):
    stages = [{"optimizer": {"lr": 1e-2}}, {"objective": "dpo", "optimizer": {"lr": 1e-3}}]
    run, other = train(data, eval_rows=12, set={"stages": stages}), train(data, objective="simpo", eval_rows=12)
    assert run.result["before"]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert luthier.evaluate(run)["task"]["chosen_probability"] == pytest.approx(
        run.result["task"]["chosen_probability"]
    )
    compared = luthier.compare(run, other)
    scores = [each.result["task"]["chosen_is_likelier"][1] for each in (run, other)]
    assert [each["score"] for each in compared["runs"]] == scores
    first = luthier.evaluate(run.path / "stages" / "1")["task"]["chosen_probability"]
    assert first[0] < first[1] == pytest.approx(run.result["task"]["chosen_probability"][0])
    assert luthier.compare(train(data), run, data=data)["task"]["metric"] == "preference_accuracy"
    report = luthier.export(run, "merged", "merged")
    assert report["same_answers"] == report["compared_answers"] > 0


def test_thumbs_train_and_are_scored_one_against_another(train):
    thumbs = [
        {"prompt": row["prompt"], "completion": row["chosen" if n % 2 else "rejected"], "label": bool(n % 2)}
        for n, row in enumerate(rows(80))
    ]
    run = train(thumbs, objective="kto", steps=12, lr=3e-3, eval_rows=30, stream=True)
    assert (run.result["task"]["rows"], run.result["task"]["after"]) == (14, 1)  # 14 are bad, and 16 good.
    assert run.events("step")[0]["examples"] == 4
    assert run.events("plan")[0]["task"]["rows"] == 14


def test_minutes_and_a_dry_run_work_with_a_reference(tiny, data):
    options = {"model": tiny(), "objective": "kto", "batch_size": 1, "epochs": 2, "eval_rows": 2}
    assert luthier.dry_run(write_jsonl("many.jsonl", rows(40)), **options)["seconds"] > 0
    assert luthier.train("many.jsonl", minutes=5, **options).result["steps"] == 76


def test_trained_pairs_are_no_proof_and_other_prompts_are_other_rows(train, data):
    run = train(data, objective="dpo", steps=12, lr=3e-3, eval_rows=2)
    verdict = luthier.evaluate(run, data)["verdict"]
    assert verdict["outcome"] != "better"
    assert "leaves out 18 rows of its training data" in " ".join(verdict["reasons"])
    elsewhere = write_jsonl("others.jsonl", [row | {"prompt": "so " + row["prompt"]} for row in rows()])
    runs = [train(data, objective="dpo", steps=1, eval_data=each, eval_rows=None) for each in (data, elsewhere)]
    with pytest.raises(luthier.InputError, match="too few are known to be the same"):
        luthier.compare(*runs)
    all_good = write_jsonl("good.jsonl", [{"prompt": "yes", "completion": "blue", "label": True}])
    with pytest.raises(luthier.InputError, match="all good or all bad"):
        luthier.compare(*runs, data=all_good)


def test_noise_is_off_and_idle_settings_are_named(train, data):
    noises = {"lora.dropout": 0.5, "model.config": {"attention_dropout": 0.5}, "training.neftune_alpha": 5}
    run = train(data, objective="dpo", lr=0, set={**noises, "loss.margin": 1})
    assert ("Dropout is off" in notices(run), "NEFTune is off" in notices(run)) == (True, True)
    assert losses(run)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert "loss.margin has no effect, since the objective is dpo." in run.events("plan")[0]["warnings"]
    assert Path(run.path, "recipe.yaml").read_text().count("beta: 0.1") == 1
    assert "loss.beta has no effect" in " ".join(train(data, beta=0.2).events("plan")[0]["warnings"])
