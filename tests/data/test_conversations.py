"""Conversations in the forms that people have, under templates with the habits of real ones."""

import json
from pathlib import Path

import pytest
import torch
from helpers import END, INPUTS, chat, plain_model
from tiny import CHATML, make_tokenizer
from transformers import AutoTokenizer

import luthier
from luthier import InputError
from luthier.data.chat import marking
from luthier.data.chat.format import ChatFormat

WEATHER = '{"name": "weather", "arguments": {"city": "Oslo"}}'


def template(name):
    return INPUTS / "templates" / f"{name}.jinja"


def rows_of(name):
    return [json.loads(line) for line in (INPUTS / name).read_text().splitlines()]


def test_turn_weights_under_other_names(trained):
    assert trained(INPUTS / "turn-weights.jsonl") == [f"right one{END}", f"right one{END}", f" Learn this.{END}"]


def test_weights_on_parts_and_ranges(inspect):
    parts = [{"type": "text", "text": "no", "train": False}, {"type": "text", "text": " sea", "weight": 0.5}]
    (item,) = inspect([chat("a", parts)])["preview"]
    assert (item["trained"], [weight for weight in item["weights"] if weight]) == (f" sea{END}", [0.5, 1])
    row = chat("a", "b")
    row["messages"][1]["train_detail"] = [{"begin_offset": 5, "end_offset": 9, "train": True}]
    with pytest.raises(InputError, match=r"train_detail\[0\] should have a begin_offset"):
        inspect([row])


def test_an_unknown_key_on_a_turn_is_named(inspect):
    row = chat("a", [{"type": "text", "text": "b", "citations": ["x"]}])
    row["messages"][0] |= {"skip_loss": True, "name": "Ada"}
    assert "not used: skip_loss, citations, name" in inspect([row])["warnings"][0]


def test_only_the_turn_with_weight_0_is_masked(inspect):
    (item,) = inspect(INPUTS / "repeated-turn.jsonl", train_on="all")["preview"]
    assert [span["text"] for span in item["spans"] if not span["trained"]] == ["<|im_start|>", "yes", "\n"]
    assert item["text"] == make_tokenizer().apply_chat_template(
        rows_of("repeated-turn.jsonl")[0]["messages"], tokenize=False
    )


def test_adjacent_calls_are_one_turn(inspect):
    (item,) = inspect(INPUTS / "adjacent-calls.jsonl")["preview"]
    first, second, _ = item["trained"].split(END)
    assert (first.count("<tool_call>"), second) == (2, "Done.")


def test_turns_printed_by_python_are_turns(inspect):
    rows = [chat("What is a nut?", "The ridge that guides the strings.", system="Be brief.")]
    expected = inspect([*rows, chat("What is a scroll?", "The carved head.")])["preview"]
    assert inspect(INPUTS / "python-repr.csv")["preview"] == expected
    as_numpy_prints_it = repr(rows[0]["messages"]).replace("}, {", "}\n {")
    assert inspect([{"messages": as_numpy_prints_it}])["preview"] == expected[:1]
    with pytest.raises(InputError, match="should be a list of turns"):
        inspect([{"messages": "[{'role': __import__('os').mkdir('ran')}]"}])
    assert not Path("ran").exists()


def test_control_tokens_are_reported_in_every_field(inspect):
    assert "control token (2 rows" in " ".join(inspect(INPUTS / "control-tokens.jsonl")["warnings"])
    for row in (chat("a", "b") | {"tools": [{"name": "f", "description": END}]}, {"text": "a<|im_start|>b"}):
        assert "control token" in " ".join(inspect([row])["warnings"])


def test_text_in_the_model_s_template_is_split_back_into_turns(inspect):
    rows = [chat("What is a nut?", "The ridge that guides the strings."), chat("What is a scroll?", "The carved head.")]
    plan = inspect(INPUTS / "templated-text.jsonl")
    assert (plan["format"], plan["preview"]) == ("chat", inspect(rows)["preview"])
    longer = chat("a", "b", "c", "d", system="Be brief.")
    text = make_tokenizer().apply_chat_template(longer["messages"], tokenize=False)
    assert inspect([{"text": text}])["preview"] == inspect([longer])["preview"]
    halves = {"prompt": text.rpartition("d<")[0], "completion": f"d{END}"}
    assert inspect([halves])["preview"] == inspect([longer], train_on="last")["preview"]
    assert inspect([{"text": text}], format="text")["format"] == "text"


def test_an_answer_follows_the_prompt_that_chat_and_exports_use(inspect, train):
    options = {"template": template("think-prefill")}
    (item,) = inspect(INPUTS / "thinking.jsonl", **options)["preview"]
    run = train(INPUTS / "thinking.jsonl", steps=40, batch_size=1, method="full", lr=0.02, **options)
    luthier.export(run, "merged", "merged")
    tokenizer, turns = AutoTokenizer.from_pretrained("merged"), rows_of("thinking.jsonl")[0]["messages"][:1]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(prompt).endswith("<think>\n")
    assert (item["tokens"][: len(prompt)], item["weights"].index(1)) == (prompt, len(prompt))
    output = plain_model("merged").generate(torch.tensor([prompt]), max_new_tokens=20)[0, len(prompt) :]
    assert tokenizer.decode(output) == luthier.chat(run, "What is 2 + 2?") + END == f"</think>\n\n4{END}"
    assert luthier.evaluate(run, INPUTS / "thinking.jsonl", generate=True)["answer_match"] == 1


def test_thinking_is_opened_once(trained):
    row = chat("a", "<think>hm</think>b")
    assert trained([row], template=template("think-prefill")) == [f"hm</think>b{END}"]


def test_a_second_call_is_not_lost(inspect):
    plan = inspect(INPUTS / "two-calls.jsonl", template=template("first-call-only"))
    assert "Oslo" in plan["preview"][0]["trained"] and "Lima" in plan["preview"][0]["trained"]
    assert "several calls" in plan["warnings"][0]
    (row,) = rows_of("two-calls.jsonl")
    row["messages"] += [{"role": "tool", "content": "snow"}, {"role": "tool", "content": "sun"}]
    (item,) = inspect([row], template=template("first-call-only"))["preview"]
    assert item["trained"] == f"<call>{WEATHER}</call>{END}<call>{WEATHER.replace('Oslo', 'Lima')}</call>{END}"


def test_arguments_that_a_template_drops_are_reported(inspect):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments.key }}{% endfor %}"
    Path("t.jinja").write_text(CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))
    assert "drops or rewrites part of a tool call" in " ".join(
        inspect(INPUTS / "one-call.jsonl", template="t.jinja")["warnings"]
    )


def test_arguments_are_json_with_their_numbers_as_written(trained):
    assert trained(INPUTS / "one-call.jsonl", template=template("string-arguments"))[0].startswith(
        '<call>weather {"city": "Oslo"}</call>'
    )
    Path("a.jsonl").write_text((INPUTS / "one-call.jsonl").read_text().replace('"Oslo"}', "[4.50]}"))
    for name in ("string-arguments", "needs-call-ids"):
        assert '{"city": [4.50]}' in trained("a.jsonl", template=template(name))[0]
    assert '{"city": [4.50]}' in trained("a.jsonl")[0]


@pytest.mark.parametrize("given", [{}, {"id": "call_with_a_long_id"}])
def test_call_ids_are_supplied_and_link_results(inspect, given):
    (row,) = rows_of("one-call.jsonl")
    row["messages"][1]["tool_calls"][0] |= given
    assert inspect([row], template=template("needs-call-ids"))["preview"][0]["trained"].startswith(f"<call>{WEATHER}")
    shown = template("needs-call-ids").read_text().replace("<call>", "{{ c.id }}")
    Path("t.jinja").write_text(shown.replace("{{ m.content", "{{ m.tool_call_id }}{{ m.content"))
    assert inspect([row], template="t.jinja")["preview"][0]["text"].count("call00001") == 2


@pytest.mark.parametrize("name", ["needs-call-ids", "string-arguments"])
def test_other_forms_of_a_call_give_the_same_tokens(inspect, name):
    hermes = [
        ("human", "Weather in Oslo?"),
        ("gpt", f"<tool_call>\n{WEATHER}\n</tool_call>"),
        ("tool", "<tool_response>\nsnow\n</tool_response>"),
        ("gpt", "It snows."),
    ]
    responses = [{"type": "function_call", **json.loads(WEATHER)}, {"type": "function_call_output", "output": "snow"}]
    first, last = chat("Weather in Oslo?", "It snows.")["messages"]
    others = [
        INPUTS / "tool-use-parts.jsonl",
        [{"conversations": [{"from": speaker, "value": text} for speaker, text in hermes]}],
        [{"messages": [first, *responses, last]}],
    ]
    expected = inspect(INPUTS / "one-call.jsonl", template=template(name))["preview"]
    assert [inspect(source, template=template(name))["preview"] for source in others] == [expected] * 3


def test_bedrock_s_tools_are_read(inspect):
    spec = {"toolSpec": {"name": "f", "inputSchema": {"json": {"type": "object"}}}}
    ours = chat("a", "b") | {"tools": [{"name": "f", "parameters": {"type": "object"}}]}
    assert inspect([chat("a", "b") | {"toolConfig": {"tools": [spec]}}])["preview"] == inspect([ours])["preview"]


def test_a_first_turn_without_a_role_does_not_make_the_file_token_ids(inspect):
    with pytest.raises(InputError, match=r"messages\[0\] has no role"):
        inspect([{"messages": [{"content": "a"}, {"role": "assistant", "content": "b"}]}])


def test_text_parts_under_value(inspect):
    assert inspect(INPUTS / "value-parts.jsonl")["preview"] == inspect([chat("Name a wood.", "Spruce.")])["preview"]
    with pytest.raises(InputError, match="is not text but image_url"):
        inspect([chat([{"type": "image_url", "value": "cat.png"}], "b")])


def test_a_tree_of_replies_gives_a_conversation_for_each_path(inspect, trained):
    ask, answers = "How do I tune a cello?", ["Start with the A string.", "Tune in fifths: A, D, G, C."]
    assert inspect(INPUTS / "reply-tree.jsonl")["preview"] == inspect([chat(ask, each) for each in answers])["preview"]
    assert trained(INPUTS / "nested-replies.jsonl") == [answers[0] + END, f"Hardened resin for the bow.{END}"]


def test_an_answer_on_several_paths_is_trained_once(inspect):
    messages = [("e", "d", "assistant"), ("a", None, "prompter"), ("b", "a", "assistant"), ("c", "b", "prompter")]
    messages += [("d", "b", "prompter"), ("f", "c", "assistant"), ("g", "f", "prompter")]
    plan = inspect([{"id": name, "parent_id": to, "role": role, "text": name} for name, to, role in messages])
    assert [item["trained"] for item in plan["preview"]] == [f"b{END}f{END}", f"e{END}"]
    assert "nobody answered" in " ".join(plan["warnings"])


def test_one_message_a_row(inspect):
    Path("a.csv").write_text("conversation_id,role,content\n1,user,a\n1,assistant,b\n2,user,c\n2,assistant,d\n")
    assert inspect("a.csv")["preview"] == inspect([chat("a", "b"), chat("c", "d")])["preview"]


def test_a_jinja_file_is_the_chat_template_and_goes_with_the_output(train):
    Path("mine.jinja").write_text("!" + CHATML)
    run = train(template="mine.jinja", steps=1)
    assert run.events("plan")[0]["preview"][0]["text"].startswith("!<|im_start|>")
    assert AutoTokenizer.from_pretrained(run.output).chat_template.endswith("#}!" + CHATML)


@pytest.mark.parametrize("train_on", ["answers", "all"])
@pytest.mark.parametrize(
    "text", [CHATML, CHATML.replace("m.role", "loop.index"), template("think-prefill").read_text()]
)
def test_shortcuts_for_long_conversations_change_nothing(inspect, monkeypatch, tiny, text, train_on):
    Path("t.jinja").write_text(text)
    row = chat(*(f"sky {n % 3}" for n in range(60)))
    for turn in row["messages"][::3]:
        turn["weight"] = 0
    options = {"template": "t.jinja", "train_on": train_on, "max_length": 400, "stream": True}
    quick = inspect([row], **options)["preview"]
    monkeypatch.setattr(marking, "FEW_ANSWERS", 1000)
    assert quick == inspect([row], **options)["preview"]


@pytest.mark.parametrize(("text", "max_length"), [(CHATML, 50_000), (template("think-prefill").read_text(), 512)])
def test_the_work_on_a_long_conversation_is_linear(inspect, monkeypatch, text, max_length):
    rendered, render = [], ChatFormat.render
    monkeypatch.setattr(
        ChatFormat,
        "render",
        lambda chat, turns, *rest, **more: rendered.append(len(turns)) or render(chat, turns, *rest, **more),
    )
    Path("t.jinja").write_text(text)
    inspect([chat(*map(str, range(2000)))], template="t.jinja", max_length=max_length, rows=0)
    assert 2000 < sum(rendered) < 10 * 2000
