"""Bulk answers of an encoder in int8 are those of sentence-transformers in fp32."""

import json

import numpy as np
import pytest
import torch
from helpers import plain_outputs, topic_rows

import luthier
from luthier.generation.encoder_engine import SAMPLE
from luthier.kernels.cpu.library import why_missing
from luthier.model.encoder import EncoderModel
from luthier.model.runtime import Products

pytestmark = pytest.mark.skipif(bool(why_missing()), reason="needs the CPU kernels")
WORDS = sorted({word for row in topic_rows(50) for word in row["text"].split()})
CLOSE_CALLS = [" ".join(np.random.default_rng(n).choice(WORDS, 6)) for n in range(300)]
TEXTS = [*(row["text"] for row in topic_rows(SAMPLE, seed=1)), *CLOSE_CALLS]


def plain_answers(run):
    outputs, reading = plain_outputs(run.output, TEXTS), json.loads((run.output / "labels.json").read_text())
    labels = np.array(reading["labels"])
    if reading["task"] == "labels":
        return labels[outputs.argmax(1)].tolist()
    return [
        labels[row >= reading["thresholds"]].tolist() or [labels[row.argmax()]] for row in outputs.sigmoid().numpy()
    ]


@pytest.fixture
def in_int8(monkeypatch):
    """The texts that were read in int8, which here rounds so badly that close calls go wrong."""
    read, real, generator = [], EncoderModel.scores_in_int8, torch.Generator().manual_seed(0)

    def coarse(model, texts):
        read.extend(texts)
        scores = real(model, texts)
        unit = model.head.scale / 12
        assert 0 < (scores - model.scores_of(texts)).abs().max() < 0.5 * unit
        return scores + 0.6 * unit * (torch.rand(scores.shape, generator=generator) - 0.5)

    monkeypatch.setattr("luthier.model.runtime._fastest_with_kernels", lambda *_: Products("fp32", "luthier", True))
    monkeypatch.setattr(EncoderModel, "scores_in_int8", coarse)
    monkeypatch.setattr("luthier.generation.encoder_engine.MOST_READ_TWICE", 0.9)
    return read


def answers(run, texts, precision="auto"):
    return [row["prediction"] for row in luthier.load(run, precision=precision).predict(texts)]


@pytest.mark.parametrize("task", ["labels", "tags"])
def test_close_calls_are_read_again_in_floats(encoder_run, in_int8, monkeypatch, task):
    run = encoder_run(task)
    assert answers(run, TEXTS) == plain_answers(run)
    assert set(in_int8) == set(TEXTS)
    monkeypatch.setattr("luthier.generation.encoder_engine.SAFETY", 0)
    assert answers(run, TEXTS) != plain_answers(run)


def test_numbers_a_few_texts_and_a_named_precision_get_floats(encoder_run, in_int8):
    answers(encoder_run(), TEXTS[: SAMPLE - 1] * 3)
    answers(encoder_run(), TEXTS, "fp32")
    assert not in_int8
    assert answers(encoder_run("regression"), TEXTS) == answers(encoder_run("regression"), TEXTS, "fp32")
    assert len(in_int8) == SAMPLE
