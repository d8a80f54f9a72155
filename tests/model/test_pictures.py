"""Pictures in packs and in the engine, against plain Transformers with each family's own processor."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from steps import load, take_gradients
from tiny_vision import FAMILIES, asking, picture, plain_inputs, saved

from luthier.data.corpus.encoding import Encoder, Parsed
from luthier.data.pictures import read_picture
from luthier.data.rows import Tally
from luthier.data.samples import Conversation, Turn
from luthier.generation.engine import Engine
from luthier.generation.jobs import SampledJob, Sampling
from luthier.model.packed_step import packer_for
from luthier.recipe.resolved import resolve_data
from luthier.recipe.schema import Data
from luthier.sequences.packs import shared_length
from luthier.sequences.pictures import spans_in, spelt
from luthier.sequences.rows import singly

WIDE, TALL, OTHER = picture(1, (60, 24)), picture(2, (20, 50)), picture(3, (60, 24))


def says(text):
    return {"role": "assistant", "content": text}


CHATS = [
    [asking(WIDE, "what is the sea"), says("blue")],
    [asking(WIDE, "what is the sky"), says("red and green")],
    [asking(OTHER, "what is the sea"), says("blue")],
    [asking("the ", TALL, " and ", WIDE), says("yes"), asking(OTHER), says("no")],
    [{"role": "user", "content": "what is the sea"}, says("green")],
]


def as_turns(messages):
    def text(part):
        if part["type"] == "text":
            return part["text"]
        return str(read_picture(Path(saved(part["image"], f"{id(part['image'])}.png")).absolute(), "a"))

    return [
        Turn(each["role"], each["content"] if isinstance(each["content"], str) else "".join(map(text, each["content"])))
        for each in messages
    ]


def examples_of(model, chats):
    encoder = Encoder(model.model_spec.vocabulary, resolve_data(Data(), None))
    rows, tally = [Parsed("", [Conversation(as_turns(each))]) for each in chats], Tally()
    examples = [each.example for each in encoder.encode(rows, tally)]
    assert tally.messages() == []
    return examples


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("lora", {}),
        ("lora", {"runtime.fast_path": False}),
        ("full", {"runtime.activation_checkpointing": True}),
        ("qlora", {}),
    ],
)
def test_loss_and_gradients_equal_plain_transformers(seeing, monkeypatch, family, method, settings):
    monkeypatch.setattr("luthier.kernels.batch.CPU_BLOCK", 12)  # Blocks end inside pictures.
    model, reference, notices = load(seeing(family), method, longest=300, **settings)
    examples, total = examples_of(model, CHATS), 0
    assert notices == []
    assert model.paths.native == (family == "idefics3" and "runtime.fast_path" not in settings)
    for chat, example in zip(CHATS, examples, strict=True):
        inputs = plain_inputs(seeing(family), family, chat)
        ids, trained = inputs["input_ids"][0], torch.from_numpy(example.trained)
        assert (
            np.where(example.tokens < 0, model.transformer.config.image_token_id, example.tokens).tolist()
            == ids.tolist()
        )
        answers = "".join(f"{each['content']}<|im_end|>" for each in chat[1::2])
        assert model.model_spec.vocabulary.decode(ids[trained]) == answers
        logits = reference(**inputs).logits[0]
        total += torch.nn.functional.cross_entropy(logits[trained - 1], ids[trained], reduction="sum")
    (expected := total / sum(len(each.trained) for each in examples)).backward()
    assert take_gradients(model.train(), examples)["loss"] == pytest.approx(expected.item(), rel=2e-5)
    for name, each in reference.named_parameters():
        if each.requires_grad and "vision" not in name:
            torch.testing.assert_close(model.trainable()[name].grad, each.grad, rtol=1e-3, atol=2e-5)
    assert not any(each.grad is not None for name, each in model.trainable().items() if "vis" in name)


def test_questions_about_one_picture_share_it_and_equal_words_do_not_make_two_one(seeing):
    model, _, _ = load(seeing(), longest=300)
    examples = examples_of(model, CHATS[:3])
    (pack,) = packer_for(model).packs(singly(examples))
    parts = [(span.key, span.part) for span in spans_in(pack.tokens[0])]
    assert len(parts) == len(set(parts)) == 2 * len(spans_in(examples[0].tokens))
    assert shared_length(examples[0].tokens, examples[2].tokens) == spans_in(examples[0].tokens)[0].start


KEYS = st.text("0f9", min_size=21, max_size=21)


@given(KEYS, KEYS, st.integers(0, 99), st.integers(0, 500), st.integers(4, 9))
def test_a_picture_is_read_back_from_its_tokens_and_shared_whole_or_not_at_all(key, other, part, columns, length):
    first, second = (np.array([5, *spelt(each, part, columns, length), 6]) for each in (key, other))
    assert spans_in([*first[:-1], *second[1:]]) == [
        (1, 1 + length, key, part, columns),
        (1 + length, 1 + 2 * length, other, part, columns),
    ]
    assert shared_length(first, second) == (length + 2 if key == other else 1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["whole", "in parts", "plainly"])
def test_the_engine_answers_as_generate_does(seeing, family, way):
    model, reference, _ = load(seeing(family), longest=300, **{"runtime.fast_path": way != "plainly"})
    vocabulary, engine = model.model_spec.vocabulary, Engine(model.eval())
    if way == "in parts":
        engine.batch.pass_tokens, engine.batch.most_scores, engine.batch.prefixes.longest_own = 10, 1, 60
    chats = [each[:-1] for each in (*CHATS, *CHATS[:2])]
    prompts = [vocabulary.encode(vocabulary.chat.prompt(Conversation(as_turns(each)))) for each in chats]
    jobs = list(engine.in_order(SampledJob(prompt, Sampling(4)) for prompt in prompts))
    assert engine.notices == [] and (way == "plainly") != bool(engine.batch.prefixes.stored)
    for chat, job in zip(chats, jobs, strict=True):
        inputs = plain_inputs(seeing(family), family, chat, for_reply=True)
        settings = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
        found = reference.eval().generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
        log_probs, tokens = torch.cat(found.logits).log_softmax(-1).max(-1)
        assert job.tokens == tokens.tolist()
        assert [each.log_prob for each in job.drawn] == pytest.approx(log_probs.tolist(), abs=2e-5)
