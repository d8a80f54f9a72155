"""Episodes with tools. A random model calls none, so its replies are dictated, and everything else is real."""

import json
import time
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import END, assert_same_weights, chat, losses, notices, plain_model, write_jsonl
from objectives.test_grpo import samples, with_advantages
from objectives.test_preferences import PLAIN_STEPS
from tiny import make_model, make_tokenizer
from transformers import AutoTokenizer

import luthier
from luthier import InputError, RunError
from luthier.generation import episodes
from luthier.generation.constraints import CallFormat
from luthier.generation.episodes import Player, Start
from luthier.generation.jobs import SampledJob, Sampling
from luthier.generation.target import Target
from luthier.recipe.schema import BaseModelSpec, Episodes
from luthier.sequences.rows import Asked

CODE = '''
import asyncio, os, random, sqlite3, time

DATABASE = sqlite3.connect(":memory:")  # It works only on the thread that made it.

def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    if os.path.exists("trouble"):
        eval(open("trouble").read())
    return DATABASE.execute("select ? + ?", (a, b)).fetchone()[0]

async def echo(text: str, times: int = 1, wait_for: str = "") -> str:
    """Repeats.

    Args:
        text: What.
        times: How often.
        wait_for: A file.
    """
    while wait_for and not os.path.exists(wait_for):
        await asyncio.sleep(0.01)
    return text * times

async def block(seconds: float) -> str:
    """Sleeps, and never yields.

    Args:
        seconds: How long.
    """
    time.sleep(seconds)
    return "slept"

def bare(a):
    return a

class Guess:
    def reset(self, level=0, **_):
        self.secret, self.found = random.randrange(10**6), False
        return f"secret {self.secret}"

    def guess(self, number: int) -> str:
        """Tries.

        Args:
            number: Which.
        """
        self.found = number == self.secret
        return "yes" if self.found else "no"

    def get_reward(self):
        return float(self.found)

class Unseeded(Guess):
    def reset(self, **_):
        self.found = False
        return str(random.SystemRandom().random())

def looks_inside(environments, completions, prompts, log_extra, **_):
    log_extra("secret", [each.secret for each in environments])
    log_extra("roles", [[turn["role"] for turn in each] for each in completions])
    return [0.1 * (str(each.secret) in prompt[-1]["content"]) for each, prompt in zip(environments, prompts)]

def by_ids(completion_ids, log_extra, **_):
    log_extra("ids", completion_ids)
    return [sum(ids) % 7 for ids in completion_ids]
'''


def call(name="add", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def after(result):
    """What ChatML puts between two replies, written out."""
    return f"\n<|im_start|>user\n<tool_response>\n{result}\n</tool_response>{END}\n<|im_start|>assistant\n"


class Dictated:
    def __init__(self, tokens):
        self.tokens = tokens

    def allows(self, token):
        return token == self.tokens[0]

    def allowed(self, size):
        return np.arange(size) == self.tokens[0]

    def advance(self, token):
        self.tokens.pop(0)


@pytest.fixture(autouse=True)
def code(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)


@pytest.fixture
def dictate(monkeypatch):
    """`script(prompt's text, sample, turn)` gives a reply. It is spelt letter by letter, as no tokenizer would."""
    tokenizer = make_tokenizer()

    def use(script):
        def job(prompt, sampling, decode):
            *_, sample, turn = sampling.seed or (0, tokenizer.decode(prompt).count("<tool_response>"))
            letters = script(tokenizer.decode(prompt), sample, turn)
            tokens = [token for letter in letters for token in tokenizer.encode(letter)]
            return SampledJob(prompt, sampling, decode, Dictated([*tokens, tokenizer.eos_token_id]))

        monkeypatch.setattr(episodes, "SampledJob", job)

    return use


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(max_position_embeddings=2048)


@pytest.fixture
def data():
    return write_jsonl("sums.jsonl", [{"prompt": f"what is {n} and 3", "answer": str(n + 3)} for n in range(60)])


@pytest.fixture
def grpo(train, model):
    usual = {"model": model, "objective": "grpo", "tool": "mine.py:add", "samples": 3, "batch_size": 2, "lr": 0.01}
    return lambda *source, **options: train(*source, **usual | {"steps": 2} | options)


def adding(text, sample, turn):
    """The first sample is right after one call, the second wrong after two, and the third calls nothing."""
    number = int(text.partition("what is ")[2].split()[0])
    replies = [[call(a=number, b=3), f"the sum is {number + 3}"], [call(a=1, b=1), call(a=2, b=2), "0"], ["the sea"]]
    return replies[sample][turn]


def play(folder, scripts, dictate, tools=("mine.py:add", "mine.py:echo"), most_tokens=None, **settings):
    dictate(lambda _, sample, turn: scripts[sample][min(turn, len(scripts[sample]) - 1)])
    target, row = Target(BaseModelSpec(name=str(folder))), Asked("row 1", "", None, {}, chat("the sky")["messages"])
    toolbox = target.toolbox(Episodes(tools=tools, **settings), most_tokens)
    start = Start(row, 0, [Sampling(200, seed=[number]) for number in range(len(scripts))])
    with target.engine() as engine:
        ((_, found),) = Player(engine, target.prompting, toolbox).play([start])
    return found, engine


@pytest.mark.parametrize("runtime", [{}, {"pack_tokens": 1}, {"fast_path": False}], ids=str)
def test_losses_and_weights_follow_the_formula(grpo, dictate, model, runtime):
    dictate(adding)
    run = grpo(method="full", set={"runtime": runtime, **PLAIN_STEPS})
    tokenizer, network = AutoTokenizer.from_pretrained(run.output), plain_model(model)
    optimizer, expected = torch.optim.AdamW(network.parameters(), 0.01, eps=1.0, weight_decay=0), []
    arguments = {"a": {"type": "integer", "description": "One."}, "b": {"type": "integer", "description": "Two."}}
    parameters = {"type": "object", "properties": arguments, "required": ["a", "b"]}
    function = {"name": "add", "description": "Adds.", "parameters": parameters, "return": {"type": "integer"}}

    def log_probs(record, sample):
        tools, question = [{"type": "function", "function": function}], record["prompt"][-1]["content"]
        tokens = tokenizer.apply_chat_template(record["prompt"], tools=tools, add_generation_prompt=True)["input_ids"]
        results, trained = [each["content"] for each in record["messages"] if each["role"] == "tool"], []
        for turn, result in enumerate([*results, None]):
            said = [token for letter in [*adding(question, sample, turn), END] for token in tokenizer.encode(letter)]
            trained += range(len(tokens), len(tokens) + len(said))
            tokens += said + (tokenizer.encode(after(result)) if result else [])
        tokens, trained = torch.tensor(tokens), torch.tensor(trained)
        return network(tokens[None]).logits[0, trained - 1].log_softmax(-1)[range(len(trained)), tokens[trained]]

    for _, step in groupby(samples(run), lambda each: each["step"]):
        scored = [(log_probs(each, at % 3), lead) for at, (each, lead) in enumerate(with_advantages(step, True))]
        loss = torch.cat([-lead * (own - own.detach()).exp() for own, lead in scored]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses(run) == pytest.approx(expected, rel=1e-3)
    torch.testing.assert_close(plain_model(run.output).state_dict(), network.state_dict(), rtol=0, atol=4e-6)
    assert [each["reward"] for each in samples(run)[:3]] == [1, 0, 0]
    assert [run.events("step")[0][name] for name in ("success", "calls", "turns")] == pytest.approx([1 / 3, 1, 2])


def test_an_episode_keeps_its_cache_while_the_others_go_on(model, dictate, either_path, monkeypatch):
    slow = [call("echo", text="late", wait_for="go"), "the end"]
    quick, end = [call(a=1, b=2), call("echo", text="red ", times=90), "blue"], Player._end

    def end_and_release(self, episode, ending):
        Path("go").touch()
        end(self, episode, ending)

    monkeypatch.setattr(Player, "_end", end_and_release)
    jobs, add = [], episodes.Engine.add
    monkeypatch.setattr(episodes.Engine, "add", lambda self, job, **given: jobs.append(job) or add(self, job, **given))
    found, engine = play(model, [quick, slow, quick], dictate, seconds=20)
    assert [each.answer for each in found] == ["blue", "the end", "blue"]
    prompt, lengths = len(found[0].replies[0].prompt), [len(each.examples()[0]) for each in found]
    assert engine.batch.computed_tokens == prompt - 1 + sum(length - prompt for length in lengths)
    for job in jobs:
        logits = plain_model(model)(torch.tensor([job.context])).logits[0, len(job.prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(logits)), job.tokens]
        torch.testing.assert_close(torch.tensor([each.log_prob for each in job.drawn]), expected, atol=1e-4, rtol=0)


def test_an_async_tool_that_blocks_does_not_use_up_its_neighbours_time(model, dictate):
    found, _ = play(model, [[call("block", seconds=0.25), "done"]] * 10, dictate, ("mine.py:block",), seconds=2)
    assert [(each.answer, each.failed_calls) for each in found] == [("done", 0)] * 10


def test_limits_errors_and_strange_replies(model, dictate):
    scripts = [
        [call(a=1, b=1)],
        [call("echo", text="sea ", times=100_000), "never"],
        [call(a=1), call("launch"), "sorry"],
        [call("echo", text=END + "sky"), "ok"],
        [f"so\n{call(a=1, b=1)}\n{call(a=2, b=2)}", "both"],
        ["<tool_call>\n{broken 7"],
        ["sky " * 60],
    ]
    for_ever, flooded, erring, spoofed, twice, broken, long = play(model, scripts, dictate, max_turns=3)[0]
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert (for_ever.ending, for_ever.calls, len(for_ever.replies), for_ever.answer) == ("out of turns", 3, 3, "")
    assert (flooded.ending, len(flooded.replies), flooded.answer) == ("out of room", 1, "")
    assert (erring.answer, erring.failed_calls) == ("sorry", 2)
    assert after("{'error': 'Tool launch not found.'}") in tokenizer.decode(erring.ids)
    assert "missing 1 required positional argument" in tokenizer.decode(erring.ids)
    assert spoofed.ids.count(tokenizer.eos_token_id) == 3 and END + "sky" in tokenizer.decode(spoofed.ids)
    assert tokenizer.decode(twice.ids).endswith(after("2\n</tool_response>\n<tool_response>\n4") + f"both{END}")
    assert (broken.ending, broken.calls, broken.answer, long.ending) == ("answered", 0, "", "cut off")


FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip() }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_an_episode_forks_where_the_template_drops_its_reasoning(model, dictate, tmp_path):
    script = [f"<think>\nthe sea\n</think>\n\n{call(a=1, b=2)}", "<think>\nso\n</think>\n\n3"]
    forgetful = make_model(tmp_path / "m", tokenizer=make_tokenizer(FORGETFUL), max_position_embeddings=2048)
    ((kept,), _), ((forked,), _) = play(model, [script], dictate), play(forgetful, [script], dictate)
    decode = make_tokenizer().decode
    assert [decode(each.tokens[each.trained]) for each in kept.examples()] == [END.join([*script, ""])]
    assert [decode(each.tokens[each.trained]) for each in forked.examples()] == [each + END for each in script]
    assert decode(forked.replies[1].prompt).endswith(f"assistant\n{call(a=1, b=2)}{END}{after(3)}")


def guessing(text, sample, turn):
    secret = int(text.partition("secret ")[2].partition("<")[0])
    return "done" if turn else call("guess", number=secret + sample)


@pytest.mark.parametrize("rows", [None, [{"prompt": "play. ", "level": n} for n in range(40)]])
def test_an_environment_draws_one_problem_for_a_prompt_s_episodes(grpo, dictate, rows):
    dictate(guessing)
    run = grpo(rows, tool=None, environment="mine.py:Guess", reward="mine.py:looks_inside", eval_rows=3)
    secrets = [each["secret"] for each in samples(run)]
    assert [len(list(same)) for _, same in groupby(secrets)] == [3] * 4
    assert [each["rewards"] for each in samples(run)[:2]] == [{"Guess": x, "looks_inside": 0.1} for x in (1, 0)]
    assert samples(run)[0]["roles"] == ["assistant", "tool", "assistant"]
    assert [(each["before"], run.result["task"]["rows"]) for each in run.result["samples"]] == [
        (each["after"], 3) for each in run.result["samples"]
    ]
    assert "different problems" not in notices(run)


def test_an_environment_scores_any_model_without_data(dictate, model):
    dictate(guessing)
    assert luthier.evaluate(model, environment="mine.py:Guess", limit=3)["task"]["success"] == [None, 1]


def test_an_environment_s_secrets_stay_hidden_and_an_id_parts_no_twins(inspect):
    rows = [{"id": f"r{n}", "prompt": f"play {n // 2}. ", "context": f"the secret is {n // 2}"} for n in range(80)]
    options = {"objective": "grpo", "environment": "mine.py:Guess"}
    plan = inspect(rows, eval_rows=10, rows=80, **options)
    assert "the secret is" not in plan["preview"][0]["text"]
    trained, held_out = ({x["text"] for x in plan["preview"] if x["held_out"] is side} for side in (False, True))
    assert held_out and trained.isdisjoint(held_out)
    assert inspect([{"prompt": "", "level": n} for n in range(30)], eval_rows=0, **options)["examples"] == 30


def test_calls_are_read_as_mistral_and_llama_write_them():
    def form(before_name, arguments, between, closing):
        parts = {"before_arguments": f'", "{arguments}": ', "between_calls": between, "before_result": closing}
        return CallFormat(SimpleNamespace(before_name=before_name, **parts), "</s>")

    mistral = form('[TOOL_CALLS][{"name": "', "arguments", ', "id": "c1"}, {"name": "', ', "id": "c1"}]</s>')
    for given in ("", ', "id": "aB3dE5gH7"'):
        one = f'{{"name": "add", "arguments": {{"a": 1}}{given}}}'
        assert mistral.read(f"[TOOL_CALLS][{one}, {one}]") == ("", [("add", '{"a": 1}')] * 2)
    llama = form('{"name": "', "parameters", "\n", "}</s>")
    assert llama.tries_a_call('{"name": "add", "parameters": {"a": ') and not llama.tries_a_call('{"name": "Ada"}')


def test_an_environment_that_cannot_be_seeded_is_named(grpo):
    assert "different problems" in notices(grpo(tool=None, environment="mine.py:Unseeded", max_new_tokens=2))


@pytest.mark.parametrize(
    ("trouble", "message"), [("time.sleep(60)", "had not ended after 2 s"), ("os._exit(3)", "ended with status 3")]
)
def test_a_tool_that_hangs_or_dies_is_named_with_its_row_and_the_run_resumes(grpo, dictate, trouble, message):
    dictate(adding)
    options, began = {"method": "qlora", "set": {"episodes.seconds": 2}}, time.monotonic()
    with pytest.raises(RunError, match=rf"sums.jsonl, line \d+: the tool add failed \(.*{message}.*resume"):
        grpo(out="run", on_event=lambda x: x["event"] == "step" and Path("trouble").write_text(trouble), **options)
    assert time.monotonic() - began < 50
    Path("trouble").unlink()
    assert_same_weights(luthier.resume("run").output, grpo(**options).output)


def test_two_ranks_learn_what_one_does(grpo):
    options = {"reward": "mine.py:by_ids", "max_new_tokens": 5, "set": PLAIN_STEPS}
    one, two = grpo(**options), grpo(devices=2, **options)
    assert samples(one) == samples(two)
    assert_same_weights(one.output, two.output, 1e-6)


def test_a_model_that_never_succeeds_is_stopped_early(grpo):
    with pytest.raises(RunError, match=r"cannot learn: on its first 32 prompts.*raise --max-new-tokens"):
        grpo(out="run", batch_size=16, steps=50, max_new_tokens=2, reward="exact")
    assert len(luthier.Run("run").events("step")) == 1


def test_the_verdict_eval_and_chat_run_episodes(grpo, dictate, cli, model, data):
    dictate(adding)
    run = grpo(eval_rows=10)
    task = run.result["task"]
    assert (task["kind"], task["success"], task["calls"], task["turns"]) == ("episodes", [1, 1], [1, 1], [2, 2])
    with pytest.raises(InputError, match=r"not run unasked.*--tool .*mine.py:add"):
        luthier.evaluate(run)
    status, out, _ = cli("eval", run.path, "--tool", "mine.py:add", "--max-turns", 1)
    assert status == 0 and "10 of 10 episodes still called a tool" in " ".join(out.split())
    assert luthier.evaluate(run, reward="number", max_new_tokens=2)["task"]["kind"] == "reward"
    assert luthier.evaluate(model, data, tool="mine.py:add", limit=4)["task"]["success"] == [None, 1]
    shown = cli("chat", run.path, "--tool", "mine.py:add", "--message", "what is 4 and 3")[1]
    assert shown == 'add({"a": 4, "b": 3})\n-> 7\nthe sum is 7\n'
    assert luthier.chat(run, "what is 5 and 3", tool="mine.py:add") == "the sum is 8"
    predicted = luthier.predict(run, data, "predicted.jsonl", limit=1, max_new_tokens=2)
    assert "predict runs none" in " ".join(predicted["warnings"])


def demonstration(n):
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": n, "b": 3}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [made]}, {"role": "tool", "content": str(n + 3)}]
    question, answer = chat(f"what is {n} and 3", str(n + 3))["messages"]
    return {"messages": [question, *turns, answer]}


def test_demonstrations_are_prompted_as_episodes_are_and_can_be_scored_by_them(train, inspect, dictate, model):
    rows, options = list(map(demonstration, range(30))), {"model": model, "tool": "mine.py:add"}
    shown, asked = (inspect(rows[:1], **options, objective=each)["preview"][0]["spans"] for each in ("sft", "grpo"))
    assert shown[0]["text"] == asked[0]["text"] and "Adds." in shown[0]["text"]
    dictate(adding)
    report = luthier.evaluate(train(rows, eval_rows=4, replay=0, steps=1, **options), tool="mine.py:add")
    assert (report["task"]["rows"], report["task"]["success"]) == (4, [1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool": "mine.py:bare"}, r"mine.py:bare: cannot be loaded.*docstring"),
        ({"tool": "mine.py:sum"}, "no function sum, only add"),
        ({"tool": "add"}, "should be a Python file and a name"),
        ({"objective": "sft"}, "no row calls one.*--objective grpo"),
        ({"shard": True, "devices": 2}, "does not work with episodes"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_begins(grpo, options, message):
    with pytest.raises(InputError, match=message):
        grpo(out="run", **options)
    assert not Path("run").exists()


def test_a_recipe_s_tool_is_not_even_loaded_unasked(model, data):
    Path("mine.py").write_text("open('ran', 'w')")
    Path("recipe.yaml").write_text("{objective: grpo, episodes: {tools: ['mine.py:add']}}")
    with pytest.raises(InputError, match=r"not done unasked.*--tool"):
        luthier.inspect(data, config="recipe.yaml", model=model)
    assert not Path("ran").exists()
