"""Masks under the kinds of chat template that real models have. The templates are written for these tests."""

import json

import pytest
from helpers import chat
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, make_model, make_tokenizer

from luthier import InputError
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Encoder, Parsed
from luthier.data.rows import Tally
from luthier.data.samples import Conversation, Turn
from luthier.recipe.resolved import resolve_data
from luthier.recipe.schema import Data

END = "<|im_end|>"
BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% elif (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}"
    "{% elif m.role == 'user' %}[Q] {{ m.content }} [A]{% else %} {{ m.content | trim }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)
CLOSES_THE_TEXT = CHATML.replace("{% endif %}", "{% else %}<|endoftext|>{% endif %}")
FORGETS_OLD_THOUGHTS = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
FORGETS_ALL_THOUGHTS = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
NO_END_TOKEN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant: ' if add_generation_prompt }}"
)
WITH_TOOLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}CALL {{ c.function | tojson }}{% endfor %}"
)
TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture
def under(inspect, tmp_path):
    def run(template, rows, adds_bos=False, **options):
        model = make_model(tmp_path / "model", tokenizer=make_tokenizer(template, adds_bos=adds_bos))
        plan = inspect(rows, model=model, **options)
        return plan["preview"], " ".join(plan["warnings"])

    return run


def tool_row(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "rain"}]
    return {"messages": [*chat("sky?")["messages"], *turns, {"role": "assistant", "content": "wet"}], "tools": [TOOL]}


@pytest.mark.parametrize("template", [CHATML, CLOSES_THE_TEXT])
def test_every_answer_and_its_end_token_is_trained_once(under, template):
    row = chat("one", "one", "assistant", "sea", "and?", system="one")
    (item,), warnings = under(template, [row])
    assert item["tokens"] == make_tokenizer(template).apply_chat_template(row["messages"])["input_ids"]
    assert (item["trained"], warnings) == (f"one{END}sea{END}", "")


def test_one_start_token_when_template_and_tokenizer_both_add_it(under):
    (item,), warnings = under(BRACKETS, [chat("sky", "blue ", system="Be brief.")], adds_bos=True)
    assert (item["text"], item["trained"]) == (f"<s>[Q] Be brief.\n\nsky [A] blue{END}", f" blue{END}")
    assert "no system turn" in warnings


def test_a_template_that_refuses_a_row_names_it(under):
    twice = {"messages": chat("a")["messages"] + chat("b", "c")["messages"]}
    with pytest.raises(InputError, match=r"line 2: .*roles must alternate"):
        under(BRACKETS, [chat("a", "b"), twice])


@pytest.mark.parametrize("template", [FORGETS_OLD_THOUGHTS, FORGETS_ALL_THOUGHTS])
def test_thinking_that_a_template_drops_is_trained_by_splitting(under, template):
    items, warnings = under(template, [chat("a", "<think>hm</think>b", "c", "<think>so</think>d")])
    assert [item["trained"] for item in items] == [f"<think>hm</think>b{END}", f"<think>so</think>d{END}"]
    assert "hm" not in items[1]["text"]
    assert "split" in warnings


def test_reasoning_fields_are_never_lost(under):
    row = chat("a", "b")
    row["messages"][1]["reasoning_content"] = "because"
    assert under(CHATML, [row])[0][0]["trained"] == f"<think>\nbecause\n</think>\n\nb{END}"
    assert (
        under(CHATML.replace("{{ m.content", "{{ m.reasoning_content }}|{{ m.content"), [row])[0][0]["trained"]
        == f"because|b{END}"
    )


def test_answers_get_an_end_token_when_the_template_has_none(under):
    items, warnings = under(NO_END_TOKEN, [chat("a", "b", "c", "d")])
    assert [item["trained"].strip() for item in items] == [f"b{END}", f"d{END}"]
    assert "is added" in warnings


def test_tools_go_through_a_template_that_knows_them(under):
    items, warnings = under(WITH_TOOLS, [tool_row({"city": "Oslo"}), tool_row('{"city":"Oslo"}')], replay=0)
    assert items[0] == items[1]
    assert items[0]["trained"] == f'CALL {{"name": "weather", "arguments": {{"city": "Oslo"}}}}{END}wet{END}'
    assert not warnings


def test_tools_are_written_out_for_a_template_that_does_not(under):
    (item,), warnings = under(CHATML, [tool_row({"city": "Oslo"})])
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    assert item["trained"] == f"<tool_call>\n{call}\n</tool_call>{END}wet{END}"
    assert json.dumps(TOOL) in item["text"]
    assert "<tool_response>\nrain\n" in item["text"]
    assert warnings.count("has no place for") == 3


def test_text_that_a_template_loses_is_reported(under):
    assert "drops or rewrites text" in under(CHATML.replace("m.content", "m.content[:30]"), [chat("a" * 40, "b")])[1]


def test_train_on_the_last_turn_or_on_everything(trained):
    row = chat("a", "b", "c", "d")
    assert trained([row], train_on="last") == [f"d{END}"]
    row["messages"][1]["weight"] = 0
    expected = f"user\na{END}\n<|im_start|>assistant\n\n<|im_start|>user\nc{END}\n<|im_start|>assistant\nd{END}"
    assert trained([row], train_on="all") == [expected]


WORDS = st.text(st.characters(codec="utf-8", exclude_characters="<"), max_size=12).map(lambda text: f"x{text}")


@given(st.lists(st.tuples(WORDS, WORDS, st.booleans()), min_size=1, max_size=4), st.booleans())
def test_the_trained_tokens_spell_exactly_the_wanted_answers(tiny_vocabulary, exchanges, with_offsets):
    exchanges[-1] = (*exchanges[-1][:2], True)
    turns = [turn for ask, say, use in exchanges for turn in (Turn("user", ask), Turn("assistant", say, float(use)))]
    vocabulary = tiny_vocabulary[with_offsets]
    encoder = Encoder(vocabulary, resolve_data(Data(), 999))
    ((item, *_),) = encoder.encode([Parsed("row", [Conversation(turns)])], Tally())
    assert vocabulary.decode(item.tokens[item.trained]) == "".join(say + END for _, say, use in exchanges if use)


@pytest.fixture(scope="module")
def tiny_vocabulary():
    class WithoutOffsets(Vocabulary):
        backend = None

    return WithoutOffsets(make_tokenizer(), 320), Vocabulary(make_tokenizer(), 320)
