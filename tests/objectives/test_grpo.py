"""GRPO against its formula in plain Transformers, on the very samples that a run drew."""

import json
import shlex
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, losses, notices, plain_model, write_jsonl
from objectives.test_preferences import PLAIN_STEPS
from tiny import make_model
from transformers import AutoTokenizer, GenerationConfig

import luthier
from luthier import InputError, RunError

REWARDS = """
import os, time

def even(completion_ids, log_extra, number, **_):
    log_extra("ids", completion_ids)
    shares = [sum(each % 2 == 0 for each in ids) / len(ids) for ids in completion_ids]
    return [0.3 if n % 4 == 0 else share for share, n in zip(shares, number)]

def sometimes(completion_ids, **_):
    return [None if ids[0] % 3 == 0 else ids[-1] % 5 for ids in completion_ids]

def fragile(completion_ids, number, trainer_state, **_):
    if trainer_state.global_step == 2 and os.path.exists("trouble"):
        return eval(open("trouble").read())
    return [ids[0] % 7 for ids in completion_ids]

def low(completion_ids, **_):
    return [sum(each < 60 for each in ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture
def data(tmp_path):
    Path("mine.py").write_text(REWARDS)
    rows = [
        {"prompt": f"what is the colour of the sky and the sea, number {n}", "number": n, "id": n + 7, "level": n}
        for n in range(40)
    ]
    return write_jsonl(tmp_path / "prompts.jsonl", rows)


@pytest.fixture
def grpo(train):
    usual = {"objective": "grpo", "reward": "mine.py:even", "samples": 4, "max_new_tokens": 6, "lr": 0.01}
    return lambda *source, **options: train(*source, **usual | options)


@pytest.fixture(scope="module")
def stopping(tmp_path_factory):
    """A model that ends about a fifth of its tokens, and whose own settings would make it greedy."""
    folder = make_model(tmp_path_factory.mktemp("stopping"), tie_word_embeddings=False)
    network, tokenizer = plain_model(folder), AutoTokenizer.from_pretrained(folder)
    network.model.embed_tokens.weight.data[:, 0] = 2
    network.lm_head.weight.data[tokenizer.convert_tokens_to_ids("<|im_end|>"), 0] = 1.3
    network.generation_config = GenerationConfig(do_sample=True, top_k=1, repetition_penalty=2.0)
    network.save_pretrained(folder)
    return str(folder)


def samples(run):
    return [json.loads(line) for line in (run.path / "samples.jsonl").read_text().splitlines()]


def with_advantages(step, scaled):
    for _, group in groupby(step, lambda each: each["row"]):
        group = list(group)
        rewards = np.array([each["reward"] for each in group], float)
        known = rewards[~np.isnan(rewards)]
        unit = known.std(ddof=1) + 1e-4 if scaled and len(known) > 1 else 1
        yield from zip(group, np.nan_to_num((rewards - known.mean()) / unit), strict=True)


CASES = {
    "plain": {},
    "KL": {"loss.beta": 0.5},
    "Dr. GRPO, hot": {"loss.normalisation": "dr_grpo", "sampling.temperature": 1.7},
    "clipped": {"sampling.updates": 3, "loss.clip": [0.02, 0.03], "loss.beta": 0.1},
    "masked": {"sampling.cut_off": "mask"},
}


@pytest.mark.parametrize("runtime", [{}, {"pack_tokens": 1}, {"fast_path": False}], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_losses_and_weights_follow_the_formula(grpo, stopping, case, runtime):
    settings = CASES[case]
    run = grpo(model=stopping, method="full", lr=0.01, steps=3, set={**settings, "runtime": runtime, **PLAIN_STEPS})
    tokenizer, network, start = AutoTokenizer.from_pretrained(stopping), plain_model(stopping), plain_model(stopping)
    optimizer, expected, clipped = torch.optim.AdamW(network.parameters(), 0.01, eps=1.0, weight_decay=0), [], 0
    is_dr, (fall, rise) = "loss.normalisation" in settings, settings.get("loss.clip", (1, 1))

    def log_probs(model, sample):
        turns = [{"role": "user", "content": sample["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        logits = model(torch.tensor([prompt + sample["ids"]])).logits[0, len(prompt) - 1 : -1]
        return (logits / settings.get("sampling.temperature", 1)).log_softmax(-1)[range(len(logits)), sample["ids"]]

    for _, step in groupby(samples(run), lambda each: each["step"]):
        step = [each for each in with_advantages(step, not is_dr) if not (case == "masked" and each[0]["cut_off"])]
        if not step:
            expected.append(0)
            continue
        leads = torch.tensor([lead for sample, lead in step for _ in sample["ids"]])
        old, first = (torch.cat([log_probs(each, x) for x, _ in step]).detach() for each in (network, start))
        for _ in range(settings.get("sampling.updates", 1)):
            ours = torch.cat([log_probs(network, sample) for sample, _ in step])
            ratios, gaps = (ours - old).exp(), first - ours
            terms = -torch.minimum(ratios * leads, ratios.clamp(1 - fall, 1 + rise) * leads)
            terms = terms + settings.get("loss.beta", 0) * ratios * (gaps.exp() - gaps - 1)
            loss, clipped = terms.sum() / (16 * 6 if is_dr else len(terms)), clipped + (ratios > 1 + rise).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        expected.append(loss.item())
    assert losses(run) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(plain_model(run.output).state_dict(), network.state_dict(), rtol=0, atol=4e-6)
    assert clipped or case != "clipped"
    ended = [each["ids"][-1] for each in samples(run) if not each["cut_off"]]
    assert 0 < len(ended) < 48
    assert set(ended) <= {tokenizer.convert_tokens_to_ids("<|im_end|>"), tokenizer.eos_token_id}


def test_samples_share_their_prompt_and_those_that_score_alike_are_not_computed(grpo):
    run = grpo(order="file", steps=1)
    (step,), drawn = run.events("step"), samples(run)
    assert [each["advantage"] for each in drawn[:4]] == [0, 0, 0, 0]
    assert step["alike_prompts"] == 1
    assert step["examples"] == sum(each["advantage"] != 0 for each in drawn)
    assert step["computed_tokens"] < step["tokens"] / 3
    assert step["reward"] == pytest.approx(np.mean([each["reward"] for each in drawn]))
    assert step["answer_tokens"] == np.mean([len(each["ids"]) for each in drawn])
    assert step["reward_std"] == pytest.approx(
        np.std(np.reshape([x["reward"] for x in drawn], (4, 4)), 1, ddof=1).mean()
    )


def test_a_reward_that_never_differs_changes_nothing_and_is_warned_of(grpo, tiny):
    run = grpo(reward="regex:never written", steps=6, method="full")
    assert "all samples get the same reward" in notices(run)
    assert_same_weights(run.output, tiny())


def test_rewards_are_weighted_and_none_is_not_zero(grpo):
    drawn = samples(grpo(reward=["mine.py:sometimes", "mine.py:even"], set={"rewards.weights": [2, -1]}, steps=1))
    assert any(each["rewards"]["sometimes"] is None for each in drawn)
    assert [x["reward"] for x in drawn] == [2 * (x["rewards"]["sometimes"] or 0) - x["rewards"]["even"] for x in drawn]
    alone = samples(grpo(reward="mine.py:sometimes", steps=1))
    assert [each["advantage"] for each in alone] == pytest.approx([lead for _, lead in with_advantages(alone, True)])
    assert None in [each["reward"] for each in alone]


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("1 / 0", "ZeroDivisionError.*line"),
        ("[float('nan')] * 4", "returned nan"),
        ("time.sleep(60)", "had not ended after 2 s"),
        ("os._exit(3)", "status 3"),
        ("[1]", "1 rewards for 4"),
    ],
)
def test_a_failing_reward_is_named_with_its_row_and_the_run_resumes(grpo, trouble, message):
    options = {"reward": "mine.py:fragile", "order": "file", "set": {"rewards.seconds": 2}}
    whole = grpo(**options)
    Path("trouble").write_text(trouble)
    with pytest.raises(RunError, match=f"prompts.jsonl, line 9: the reward fragile failed.*{message}.*resume"):
        grpo(**options, out="run")
    Path("trouble").unlink()
    resumed = luthier.resume("run")
    assert resumed.events("resume")[0]["step"] == 2
    assert_same_weights(resumed.output, whole.output)


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_a_resumed_run_draws_and_learns_the_same(grpo, crashed, method):
    options = {"objective": "grpo", "reward": "mine.py:even", "samples": 4, "max_new_tokens": 6, "lr": 0.01}
    options |= {"method": method, "beta": 0.3, "save_every": 2, "steps": 5, "stream": method == "lora"}
    whole, resumed = grpo(**options), luthier.resume(crashed(at={"event": "step", "step": 3}, **options))
    assert samples(resumed) == samples(whole)
    assert whole.events("step")[-1]["kl"] > 0
    assert_same_weights(resumed.output, whole.output)


@pytest.mark.parametrize("shard", [False, True])
def test_two_ranks_learn_what_one_does(grpo, shard):
    options = {"batch_size": 3, "steps": 3, "beta": 0.2 * shard, "eval_rows": 3, "set": PLAIN_STEPS}
    one, two = grpo(**options), grpo(**options, devices=2, shard=shard)
    assert [each["ids"] for each in samples(two)] == [each["ids"] for each in samples(one)]
    assert two.result["task"] == one.result["task"]
    assert_same_weights(one.output, two.output, 1e-5)


def test_the_verdict_is_on_held_out_reward_and_eval_repeats_it(grpo, data, cli):
    run = grpo(reward="mine.py:low", eval_rows=12, steps=25, samples=8, lr=0.02, eval_every=10)
    task = run.result["task"]
    assert (task["kind"], task["rows"]) == ("reward", 12)
    assert task["after"] > task["before"] + 0.3
    kept = next(each for each in run.events("eval") if each["step"] == run.result["stages"][0]["kept_step"])
    assert task["after"] == pytest.approx(kept["reward"])
    assert "Reward" in (run.path / "report.html").read_text()
    with pytest.raises(InputError, match=r"not run unasked.*--reward .*mine\.py:low"):
        luthier.evaluate(run)
    assert luthier.evaluate(run, reward="mine.py:low")["task"] == task
    assert (
        luthier.evaluate(run, data, reward="length", base=False)["task"]["rows"] == 20
    )  # The other 20 were trained on.
    assert luthier.compare(run, run)["runs"][0]["score"] == task["after"]
    assert "samples.jsonl" in cli("watch", run.path)[1].partition("\nAnswers ")[2]


def test_a_stored_recipe_runs_its_file_only_when_asked(grpo, crashed, monkeypatch, tmp_path):
    options = {"objective": "grpo", "reward": "mine.py:even", "samples": 2, "max_new_tokens": 3}
    run = crashed(at={"event": "step"}, **options)
    Path("mine.py").write_text(REWARDS + "\nopen('ran', 'w')")
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "another-user"))
    recipe = run.path / "recipe.yaml"
    assert luthier.inspect(config=recipe)["rewards"] == "even"
    with pytest.raises(InputError, match=r"not done unasked.*--reward \S*mine\.py:even"):
        luthier.train(config=recipe)
    Path("other").mkdir()
    Path("other/mine.py").write_text(REWARDS)
    with pytest.raises(InputError, match="not done unasked"):
        luthier.train(config=recipe, metric="other/mine.py:even")
    with pytest.raises(InputError, match=r"--set") as refusal:
        luthier.resume(run)
    assert not Path("ran").exists()
    setting = shlex.split(refusal.value.fix)[-1]
    assert luthier.resume(run, set=[setting]).status == "done"
    assert_same_weights(luthier.train(config=recipe, reward="mine.py:even").output, run.output)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 1}, "at least 2"),
        ({"reward": "number"}, "no row has an expected number"),
        ({"reward": None}, "a reward has to be named"),
        ({"reward": "mine.py:odd"}, "no function odd, only even"),
        ({"reward": "regex:("}, "regular expression"),
        ({"reward": "judge:big@https://me:sesame@example.com"}, "^(?!.*sesame).*LUTHIER_JUDGE_KEY"),
        ({"set": {"rewards.weights": [1, 2]}}, "one for each"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_begins(grpo, options, message):
    with pytest.raises(InputError, match=message):
        grpo(out="run", **options)
    assert not Path("run").exists()
