"""For generated rows and templates: all supplied text is trained, shown or reported, after the generation prompt.

The template that is saved with a model gives that same prompt by itself. The real templates are those that TRL ships.
"""

import re
import shlex
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from jinja2 import TemplateError
from tiny import make_tokenizer

from luthier import InputError
from luthier.data.chat import saved_template
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.encoding import Encoder
from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.summary import preview
from luthier.data.readers.data_file import DataFile
from luthier.data.rows import Row, Tally
from luthier.data.samples import Conversation
from luthier.recipe.resolved import resolve_data
from luthier.recipe.schema import Data

PIECE = re.compile(r"Piece\d+X")
ENDINGS = st.sampled_from(["", " é音", ' "so"', "\nmore", " a\\b", " "])
REAL_TEMPLATES = [
    path
    for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
    if not path.stem.endswith("_training")  # TRL's own variants of the makers' templates.
]


@st.composite
def conversations(draw):
    numbers = count()

    def piece():
        return f"Piece{next(numbers)}X"

    def text():
        return piece() + draw(ENDINGS)

    def answer(calls=0):
        turn = {"role": "assistant", "content": text() if not calls or draw(st.booleans()) else ""}
        thinking = draw(st.sampled_from([None, None, "field", "tags"]))
        if thinking == "field":
            turn["reasoning_content"] = text()
        elif thinking == "tags" and turn["content"]:
            turn["content"] = f"<think>\n{text()}\n</think>\n\n{turn['content']}"
        if calls:
            functions = [
                {"name": "look_up", "arguments": {"what": text(), "more": {"deep": [piece()]}}} for _ in range(calls)
            ]
            turn["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return turn

    messages, uses_tools = [{"role": "system", "content": text()}] if draw(st.booleans()) else [], draw(st.booleans())
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": text()})
        if calls := draw(st.integers(0, 2)) if uses_tools else 0:
            messages += [answer(calls), *({"role": "tool", "content": text()} for _ in range(calls))]
        messages.append(answer())
    parameters = {"type": "object", "properties": {"what": {"type": "string", "description": "What"}}}
    tool = {"type": "function", "function": {"name": "look_up", "description": piece(), "parameters": parameters}}
    return {"messages": messages, "tools": [tool]} if uses_tools else {"messages": messages}


@st.composite
def templates(draw):
    """A template put together from the habits of real ones."""
    habits = [
        [
            "",
            "{% if tools %}{{ tools | tojson }}{% endif %}",
            "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}",
        ],
        [
            "{% for m in messages %}",
            "{% for m in messages if m.role != 'system' %}",
            "{% for m in messages if m.role != 'tool' %}",
        ],
        ["<|im_start|>{{ m.role }}\n", "{{ m.role | upper }} {{ loop.index }}: "],
        ["", "{{ m.reasoning_content }}", "{{ m.reasoning_content if loop.last }}"],
        [
            "{{ m.content }}",
            "{{ m.content | trim }}",
            "{{ m.content.split('</think>')[-1] }}",
            "{{ m.content if not m.tool_calls }}",
            "{{ m.content | tojson if m.role == 'tool' else m.content }}",
        ],
        [
            "",
            "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
            "{% for c in m.tool_calls %}{{ c.id[0] }}{{ c.function.name + c.function.arguments }}{% endfor %}",
            "{{ m.tool_calls[0].function | tojson if m.tool_calls }}",
            "{% for c in m.tool_calls %}{{ c.function.arguments.values() | select('string') | join }}{% endfor %}",
        ],
        ["<|im_end|>\n{% endfor %}", "\n{% endfor %}"],
        ["{% if add_generation_prompt %}<|im_start|>assistant\n"],
        ["{% endif %}", "<think>\n{% endif %}", "<think></think>{% endif %}", "{% else %}<|endoftext|>{% endif %}"],
    ]
    return "".join(draw(st.sampled_from(choices)) for choices in habits)


def prepared(rows, vocabulary, **options):
    """The rows' samples, their examples as `inspect` shows them, and all that is said about them."""
    settings, tally = resolve_data(Data(sources=["rows"], max_length=100_000, **options), None), Tally()
    reading = Reading(settings, vocabulary, lambda *_: (Row("row", row) for row in rows))
    parsed = list(parse([DataFile("rows.jsonl", None)], reading, tally))
    examples = [preview(item.example, vocabulary) for item in Encoder(vocabulary, settings).encode(parsed, tally)]
    said = " ".join([*tally.messages(), *(description for _, description in tally.shapes)])
    return [sample for row in parsed for sample in row.samples], examples, said


def trained_after(example, prompt):
    """What is trained from the end of `prompt` on, if the example starts with it and trains right there."""
    place = 0
    for span in example["spans"] if example["text"].startswith(prompt) else ():
        if span["trained"] and place <= len(prompt) < place + len(span["text"]):
            return span["text"]
        place += len(span["text"])
    return None


def plain_prompt(messages, tokenizer):
    with suppress(TemplateError):
        if PIECE.search(text := tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)):
            return text
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return tokenizer.apply_chat_template(as_parts, add_generation_prompt=True, tokenize=False)


def check_conversation(row, vocabulary):
    (conversation,), examples, said = prepared([row], vocabulary)
    shown = "".join(example["text"] for example in examples)
    if "drops or rewrites" not in said:
        assert [piece for piece in PIECE.findall(str(row)) if piece not in shown] == []
    is_plain = (
        "tools" not in row and "think" not in str(row) and "reasoning" not in str(row) and "system turn" not in said
    )
    saved = saved_template.for_chat(vocabulary.chat, None)
    for index, message in enumerate(row["messages"]):
        if message["role"] != "assistant":
            continue
        prompt = vocabulary.chat.prompt(Conversation(conversation.turns[:index], conversation.tools))
        if is_plain:
            assert prompt == plain_prompt(row["messages"][:index], vocabulary.tokenizer)
        sent = {"conversation": row["messages"][:index], "tools": row.get("tools"), "chat_template": saved}
        assert vocabulary.tokenizer.apply_chat_template(**sent, add_generation_prompt=True, tokenize=False) == prompt
        answers = [answer for example in examples if (answer := trained_after(example, prompt))]
        assert answers, f"no example trains turn {index} after its generation prompt"
        assert set(PIECE.findall(answers[0])) <= set(PIECE.findall(str(message))), "only the answer is trained"
        if "drops or rewrites" not in said:
            assert set(PIECE.findall(str(message))) <= set(PIECE.findall("".join(each["trained"] for each in examples)))


@pytest.fixture(scope="module")
def plain():
    return Vocabulary(make_tokenizer(), 320)


@settings(max_examples=120)
@given(conversations(), templates())
def test_generated_templates(plain, row, template):
    check_conversation(row, plain.with_chat_template(template))


@pytest.mark.parametrize("path", REAL_TEMPLATES, ids=lambda path: path.stem)
def test_real_templates(path):
    tokenizer = make_tokenizer(path.read_text(encoding="utf-8"))
    controls = re.findall(r"<[|｜][^<>\s'\"{]+>|<\w+\|>|</s>|<\w+_of_turn>", tokenizer.chat_template)
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(set(controls))})
    vocabulary = Vocabulary(tokenizer, len(tokenizer))

    @settings(phases=[Phase.generate], max_examples=8)
    @given(conversations())
    def check(row):
        if path.stem == "gptoss":  # It refuses a turn that has text and reasoning beside a call, which is a bad row.
            assume(not any(each["content"] and each.get("tool_calls") for each in row["messages"]))
        check_conversation(row, vocabulary)

    check()


@pytest.mark.parametrize("path", [x for x in REAL_TEMPLATES if x.stem == "lfm2_2_5"])
def test_reasoning_beside_text_and_a_call_reaches_a_template_that_reads_thinking(plain, path):
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"what": "Piece4X"}}}
    calling = {"role": "assistant", "content": "Piece2X", "reasoning_content": "Piece3X", "tool_calls": [call]}
    turns = [{"role": "user", "content": "Piece1X"}, calling, {"role": "tool", "content": "Piece5X"}]
    row = {"messages": [*turns, {"role": "assistant", "content": "Piece6X"}]}
    check_conversation(row, plain.with_chat_template(path.read_text(encoding="utf-8")))


NAMES = [
    "question",
    "answer",
    "id",
    "Setting",
    "input",
    "notes",
    "system",
    "explanation",
    "a",
    "b",
    "x",
    "text",
    "label",
]
VALUES = ["Piece{}X", "Piece{}X is a sentence of nine words, more or less.", "{}"]


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from(NAMES), st.tuples(st.sampled_from(VALUES), st.sampled_from([0, 0, 0, 4])), min_size=2
    )
)
def test_every_column_is_shown_or_named_and_offered_flags_work(plain, monkeypatch, columns):
    monkeypatch.setattr("luthier.data.corpus.parsing.EVIDENCE_ROWS", 3)
    numbers, options = count(1000, 7), {}
    rows = [
        {name: value.format(next(numbers)) for name, (value, first) in columns.items() if row >= first}
        for row in range(6)
    ]
    try:
        _, examples, said = prepared(rows, plain)
    except InputError as question:
        if not (offer := re.search(r"--prompt (\S+) --answer (\S+)", str(question))):
            return
        options = {"prompt": shlex.split(offer[1])[0], "answer": shlex.split(offer[2])[0], "bad_rows": "skip"}
        _, examples, said = prepared(rows, plain, **options)
    shown, left_out = "".join(example["text"] for example in examples), said.partition("not used: ")[2].split(", ")
    assert examples
    assert [name for name, value in rows[-1].items() if value not in shown and name not in left_out] == []
