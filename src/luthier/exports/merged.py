"""A model with its adapter folded in, checked against the adapter."""

import shutil
from pathlib import Path

import torch

from luthier.errors import RunError
from luthier.generation.target import Target
from luthier.hardware.devices import DTYPES
from luthier.model.probe import SENTENCE
from luthier.runs.checkpoints import TRAINING_FILES
from luthier.runs.results import ExportReport
from luthier.weights.blueprint import read_blueprint
from luthier.weights.merging import load_mapped, mapped_logits, write_merged

LARGEST_DIFFERENCE = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.2}
"""Relative to the size of the logits. More than this is no longer rounding."""


def copy_weights(source: Path, destination: Path) -> None:
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns(*TRAINING_FILES, ".*"), dirs_exist_ok=True)


def _stored_dtype(target: Target) -> torch.dtype:
    stored = getattr(target.blueprint.config, "dtype", None)
    return stored if stored in (torch.bfloat16, torch.float16) else torch.float32


def export_merged(target: Target, folder: Path, dtype_name: str) -> ExportReport:
    blueprint, dtype = target.blueprint, DTYPES.get(dtype_name) or _stored_dtype(target)
    tokens = [*blueprint.vocabulary.encode(SENTENCE)[:48], *blueprint.new_rows[:8]]
    network = load_mapped(blueprint)
    expected, rounds_inputs = mapped_logits(network, tokens), getattr(network, "is_loaded_in_8bit", False)
    left_out = write_merged(network, blueprint, folder, dtype)
    del network
    written = read_blueprint(type(blueprint.spec)(name=str(folder), trust_remote_code=blueprint.spec.trust_remote_code))
    logits = mapped_logits(load_mapped(written), tokens)
    relative = float((logits - expected).norm() / expected.norm())
    if not relative <= LARGEST_DIFFERENCE[torch.bfloat16 if rounds_inputs else dtype]:
        raise RunError(
            f"The merged model's logits differ from the trained model's by {relative:.1%}, so it was "
            "not kept. Try --dtype fp32."
        )
    return {
        "dtype": next(name for name, each in DTYPES.items() if each == dtype),
        "logit_difference": float((logits - expected).abs().max()),
        "top_token_agreement": float((logits.argmax(-1) == expected.argmax(-1)).float().mean()),
        "warnings": [f"Left out {left_out[0]} and the rest of its part, which are quantized."] if left_out else [],
    }
