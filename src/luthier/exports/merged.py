"""A folder of weights for Transformers: an adapter, or a model with its adapter folded in."""

import re
import shutil
from pathlib import Path

import torch

from luthier.errors import InputError, RunError
from luthier.generation.target import Target
from luthier.hardware.devices import DTYPES
from luthier.model.probe import SENTENCE
from luthier.recipe.schema import BaseModelSpec
from luthier.runs.checkpoints import TRAINING_FILES
from luthier.runs.results import ExportReport
from luthier.storage import read_json, write_json
from luthier.weights.merging import load_mapped, mapped_logits, write_merged
from luthier.weights.model_spec import ModelSpec, read_model_spec
from luthier.weights.origin import ADAPTER_CONFIG

ONLY_FOR_TRAINING = re.compile("drop|use_cache|output_router_logits|router_aux_loss_coef|router_jitter_noise")
"""Keys of a model's config that change no answer."""
LARGEST_DIFFERENCE = {torch.float32: 0.005, torch.float16: 0.05, torch.bfloat16: 0.2}
"""Relative to the size of the logits. More than this is no longer rounding."""


def require_plain_adapter(model_spec: ModelSpec) -> None:
    """Refuse to ship an adapter that plain PEFT would load onto another model than it was trained on."""
    if lost := [key for key in model_spec.source.config if not ONLY_FOR_TRAINING.search(key)]:
        cause = f"An adapter cannot carry model.config ({', '.join(lost)}), so it would answer otherwise in PEFT."
        raise InputError(cause=cause, fix="Export it with --to merged, or to the Hub with --merge.", key="export.to")


def export_adapter(target: Target, folder: Path) -> None:
    """Copy an adapter, naming its base where that is now. The project may have been moved."""
    shutil.copytree(target.folder, folder, ignore=shutil.ignore_patterns(*TRAINING_FILES, ".*"), dirs_exist_ok=True)
    config, base = read_json(folder / ADAPTER_CONFIG), target.model_spec.source.name
    if config.get("base_model_name_or_path") != base:
        write_json(folder / ADAPTER_CONFIG, config | {"base_model_name_or_path": base})
    target.prompting.save_for_other_tools(folder, target.model_spec.vocabulary)


def export_merged(target: Target, folder: Path, dtype_name: str) -> ExportReport:
    model_spec = target.model_spec
    stored = getattr(model_spec.config, "dtype", None)
    dtype = DTYPES.get(dtype_name) or (stored if stored in (torch.bfloat16, torch.float16) else torch.float32)
    tokens = [*model_spec.vocabulary.encode(SENTENCE)[:48], *model_spec.new_rows[:8]]
    network = load_mapped(model_spec)
    expected, rounds_inputs = mapped_logits(network, tokens), getattr(network, "is_loaded_in_8bit", False)
    left_out = write_merged(network, model_spec, folder, dtype)
    del network
    target.prompting.save_for_other_tools(folder, model_spec.vocabulary)
    written = read_model_spec(BaseModelSpec(name=str(folder), trust_remote_code=model_spec.source.trust_remote_code))
    logits = mapped_logits(load_mapped(written), tokens)
    relative = float((logits - expected).norm() / expected.norm())
    if not relative <= LARGEST_DIFFERENCE[torch.bfloat16 if rounds_inputs else dtype]:
        cause = f"The merged model's logits differ from the trained model's by {relative:.1%}, so it was not kept."
        raise RunError(f"{cause} Try --dtype fp32.")
    return {
        "dtype": next(name for name, each in DTYPES.items() if each == dtype),
        "logit_difference": float((logits - expected).abs().max()),
        "top_token_agreement": float((logits.argmax(-1) == expected.argmax(-1)).float().mean()),
        "warnings": [f"Left out {left_out[0]} and the rest of its part, which are quantized."] if left_out else [],
    }
