"""What an encoder ships as, read by the tools that it is for."""

import json

import numpy as np
import pytest
import torch
from helpers import plain_outputs, topic_rows
from tokenizers import Tokenizer

import luthier
from luthier.errors import InputError

TEXTS = [row["text"] for row in topic_rows(30, seed=7)] + ["Something else, 12!"]


def assert_same_answers(run, outputs, folder):
    """By the manual's rules for reading the outputs."""
    reading, rows = (
        json.loads((folder / "labels.json").read_text()),
        luthier.load(run).predict(TEXTS),
    )
    ours, labels = [row["prediction"] for row in rows], np.array(reading["labels"])
    if reading["task"] == "labels":
        assert ours == labels[outputs.argmax(1)].tolist()
    elif reading["task"] == "tags":
        shares = 1 / (1 + np.exp(-outputs))
        assert ours == [labels[row >= reading["thresholds"]].tolist() or [labels[row.argmax()]] for row in shares]
    else:
        assert ours == pytest.approx(outputs[:, 0], abs=0.06)


@pytest.mark.parametrize("task", ["labels", "tags", "regression"])
def test_the_output_gives_the_same_answers_in_sentence_transformers(encoder_run, task):
    run = encoder_run(task)
    assert_same_answers(run, plain_outputs(run.output, TEXTS).numpy(), run.output)


def test_tags_probabilities_are_the_sigmoid_of_the_outputs(encoder_run):
    rows = luthier.load(encoder_run("tags")).predict(TEXTS, probabilities=True)
    ours = torch.tensor([[row[f"p_{tag}"] for tag in ("bird", "fruit", "tool")] for row in rows])
    assert torch.allclose(ours, plain_outputs(encoder_run("tags").output, TEXTS).sigmoid(), atol=1e-3)


@pytest.mark.parametrize("task", ["labels", "tags"])
def test_onnx_runs_in_onnxruntime_with_its_tokenizer_and_labels(encoder_run, tmp_path, task):
    onnxruntime, folder = pytest.importorskip("onnxruntime"), tmp_path / "onnx"
    report = luthier.export(encoder_run(task), "onnx", folder)
    assert report["same_answers"] == report["compared_answers"] == 60
    encodings = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(TEXTS)
    inputs = {"input_ids": [each.ids for each in encodings], "attention_mask": [x.attention_mask for x in encodings]}
    (outputs,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)
    assert_same_answers(encoder_run(task), outputs, folder)
    assert b"/tmp/" not in (folder / "model.onnx").read_bytes()
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()


def test_a_whole_copy_is_checked_and_still_answers(encoder_run, tmp_path):
    report = luthier.export(encoder_run("regression"), "merged", "copy")
    assert report["same_answers"] == report["compared_answers"] == 60
    assert luthier.chat("copy", TEXTS[0]) == luthier.chat(encoder_run("regression"), TEXTS[0])


def test_the_hub_gets_the_head_and_a_card(encoder_run, hub):
    luthier.export(encoder_run(), "hub", "someone/topics")
    files = hub.repositories["someone/topics"]
    assert {"modules.json", "3_Dense/model.safetensors", "labels.json"} <= set(files)
    assert b"library_name: sentence-transformers" in files["README.md"]


def test_forms_of_the_other_kind_of_model_are_refused_with_the_way_there(encoder_run, encoder, train):
    with pytest.raises(InputError, match="train again with: --model HuggingFaceTB"):
        luthier.export(encoder_run(), "gguf", "model.gguf")
    with pytest.raises(InputError, match="is for encoders"):
        luthier.export(train(), "onnx", "model")
    with pytest.raises(InputError, match="has not trained"):
        luthier.chat(encoder(), "owl")
