"""An encoder as ONNX or as a folder, and whether either answers in other tools as the run did."""

import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import AutoModel

from luthier.display import counted
from luthier.errors import InputError, RunError, first_line, require
from luthier.evaluation.eval_set import evenly
from luthier.evaluation.records import kept_eval_set
from luthier.exports.checking import compared_answers
from luthier.generation.target import Target
from luthier.model.encoder import PROBE_TEXTS
from luthier.model.heads import answers_from
from luthier.runs.checkpoints import TRAINING_FILES
from luthier.runs.results import ExportReport
from luthier.storage import read_json, write_json
from luthier.weights.encoder_files import LABELS_FILE, read_head

MODEL_FILE, MOST_ROWS, ROWS_AT_ONCE = "model.onnx", 200, 8
LARGEST_DIFFERENCE = 0.005
"""Relative to the size of the outputs. More than this is no longer rounding."""
Outputs = Callable[[Any, Any], Any]
"""From padded ids and their mask to the head's outputs, all as NumPy arrays."""


class Whole(nn.Module):
    """What a folder holds, from plain Transformers and torch."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        super().__init__()
        options = {"attn_implementation": "eager", "trust_remote_code": trust_remote_code}
        self.encoder, head = AutoModel.from_pretrained(folder, dtype=torch.float32, **options), read_head(folder)
        assert head is not None
        self.weight, self.bias = nn.Parameter(head.weight), nn.Parameter(head.bias)
        self.eval().requires_grad_(False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]
        embeddings = nn.functional.normalize((hidden * attention_mask[:, :, None]).sum(1))
        return nn.functional.linear(embeddings, self.weight, self.bias)

    def outputs(self, ids: Any, mask: Any) -> Any:
        return self(torch.from_numpy(ids), torch.from_numpy(mask)).numpy()


def require_onnx() -> Any:
    require("onnxscript", "An ONNX export", "onnx")
    return require("onnxruntime", "An ONNX export", "onnx")


def _padding_tokenizer(target: Target) -> Tokenizer:
    """The one that the ONNX file comes with: it pads a batch, and cuts a text to the encoder's window."""
    own = target.model_spec.vocabulary.tokenizer
    if (backend := target.model_spec.vocabulary.backend) is None:
        raise InputError(target.name, "has a tokenizer that runs only in Python, so it cannot be shipped.")
    tokenizer = Tokenizer.from_str(backend.to_str())
    tokenizer.enable_padding(pad_id=own.pad_token_id or 0, pad_token=own.pad_token or "")
    tokenizer.enable_truncation(target.prompting.max_length or target.model_spec.window)
    return tokenizer


def _arrays(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Any]:
    encodings = tokenizer.encode_batch(list(texts))
    return [np.array([getattr(each, name) for each in encodings], np.int64) for name in ("ids", "attention_mask")]


def _with_answers_checked(target: Target, folder: Path, tokenizer: Tokenizer, outputs: Outputs) -> ExportReport:
    if not (eval_set := kept_eval_set(target.run)) or not eval_set.questions:
        return {}
    questions = evenly(eval_set.questions, MOST_ROWS)
    texts, encoder = [each.message for each in questions], target.load_encoder()
    parts = (texts[at : at + ROWS_AT_ONCE] for at in range(0, len(texts), ROWS_AT_ONCE))
    found = np.concatenate([outputs(*_arrays(tokenizer, part)) for part in parts])
    ours = answers_from(found, read_json(folder / LABELS_FILE))
    the_run_s = [each.answer for each in encoder.head.decide(encoder.scores_of(texts))]
    report = compared_answers(eval_set, questions, ours, the_run_s, "Answer long texts with luthier predict or serve.")
    if long_ones := sum(len(each) > 1 for each in encoder.windows_of(texts)):
        cut = f"Other tools read only the first {encoder.window:,} tokens of a text, where Luthier reads all of it."
        report["warnings"].append(f"{cut} That cuts {counted(long_ones, 'text')} of the {len(texts)} compared.")
    return report | {"through_template": len(texts), "on_trained_rows": bool(eval_set.folds or eval_set.is_all_trained)}


def export_encoder(target: Target, folder: Path) -> ExportReport:
    shutil.copytree(target.folder, folder, ignore=shutil.ignore_patterns(*TRAINING_FILES, ".*"), dirs_exist_ok=True)
    plain = Whole(folder, target.model_spec.source.trust_remote_code)
    return _with_answers_checked(target, folder, _padding_tokenizer(target), plain.outputs)


def export_onnx(target: Target, folder: Path) -> ExportReport:
    onnxruntime, tokenizer = require_onnx(), _padding_tokenizer(target)
    plain, names = Whole(target.folder, target.model_spec.source.trust_remote_code), ["input_ids", "attention_mask"]
    example, axes = tuple(map(torch.from_numpy, _arrays(tokenizer, PROBE_TEXTS[1:]))), {0: "texts", 1: "tokens"}
    try:
        program = torch.onnx.export(
            plain, example, input_names=names, output_names=["logits"], dynamic_shapes=[axes, axes], verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"This encoder cannot be written as ONNX ({first_line(error)}). Use --to merged.") from error
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # It holds stack traces, with this machine's paths.
    program.save(folder / MODEL_FILE)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    write_json(folder / LABELS_FILE, read_json(target.folder / LABELS_FILE))
    session = onnxruntime.InferenceSession(str(folder / MODEL_FILE), providers=["CPUExecutionProvider"])

    def outputs(*arrays: Any) -> Any:
        return session.run(None, dict(zip(names, arrays, strict=True)))[0]

    others = _arrays(tokenizer, [*PROBE_TEXTS, " ".join(PROBE_TEXTS)])  # Of another shape than it was traced on.
    expected, found = plain.outputs(*others), outputs(*others)
    if not (difference := np.linalg.norm(found - expected) / np.linalg.norm(expected)) <= LARGEST_DIFFERENCE:
        raise RunError(
            f"The ONNX file's outputs differ from the trained model's by {difference:.1%}, so it was not kept."
        )
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    report: ExportReport = {"dtype": "fp32", "logit_difference": float(np.abs(found - expected).max())}
    return report | _with_answers_checked(target, folder, saved, outputs)
