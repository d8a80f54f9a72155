"""Writing a GGUF tensor by tensor, and reading it back to check it."""

import re
import shutil
import subprocess
from collections.abc import Iterable
from copy import deepcopy
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from luthier.data.chat.saved_template import as_one
from luthier.display import short_path
from luthier.errors import InputError, RunError, require
from luthier.exports.gguf import tokenizer
from luthier.exports.gguf.families import FAMILIES, Architecture
from luthier.exports.gguf.mmproj import has_mmproj, write_mmproj
from luthier.exports.gguf.modelfile import modelfile, modelfile_warnings
from luthier.generation.target import Target
from luthier.runs.results import ExportReport
from luthier.storage import atomic_folder, publish, staging_folder
from luthier.weights.merging import load_mapped, merge
from luthier.weights.model_spec import ModelSpec
from luthier.weights.towers import is_multimodal, tower_names

OWN_TYPES = ("F32", "F16", "Q8_0", "Q4_0")
K_QUANTS = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K")
TABLES = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")
BLOCK, ROWS_CHECKED, LARGEST_ERROR = 32, 8, 0.5
Rows = dict[str, NDArray[np.float32]]


def _not_covered(obstacle: str) -> InputError:
    command = "python convert_hf_to_gguf.py DIR --outfile model.gguf"
    fix = f"Export with --to merged --out DIR, then run in a llama.cpp checkout: {command}"
    return InputError(cause=f"--to gguf does not cover {obstacle}.", fix=fix)


def _architecture(model_spec: ModelSpec) -> Architecture:
    config = deepcopy(model_spec.text_config)
    if config.model_type not in FAMILIES:
        raise _not_covered(f"the {config.model_type} architecture")
    config.vocab_size = model_spec.vocabulary.size
    return FAMILIES[config.model_type](config)


def require_convertible(model_spec: ModelSpec, quant: str, *, has_pictures: bool) -> None:
    require("gguf", "Writing GGUF", "gguf")
    if quant.upper() not in OWN_TYPES + K_QUANTS:
        raise InputError(f"--quant {quant}", f"should be one of {', '.join(OWN_TYPES + K_QUANTS)}.", key="export.quant")
    if quant.upper() in K_QUANTS and not shutil.which("llama-quantize"):
        cause = "needs llama.cpp's llama-quantize on the PATH."
        raise InputError(f"--quant {quant}", cause, "Install it, or use Q8_0 or Q4_0.", key="export.quant")
    if has_pictures and not has_mmproj(model_spec):
        raise _not_covered("this model's vision tower, without which it cannot see its pictures")
    if obstacle := _architecture(model_spec).obstacle():
        raise _not_covered(obstacle)
    if not tokenizer.kind_of(model_spec.vocabulary):
        raise _not_covered("this tokenizer")


def _type_of(name: str, shape: tuple[int, ...], quant: str) -> str:
    if len(shape) == 1 or quant == "F32":
        return "F32"
    if shape[-1] % BLOCK:
        return "F16"
    return "Q8_0" if quant == "Q4_0" and name in TABLES else quant


def _gguf_names(names: Iterable[str], architecture: Architecture) -> dict[str, str]:
    import gguf

    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.name.upper()], architecture.config.num_hidden_layers)
    renamed = {}
    for name in names:
        found = known.get_name(
            re.sub(r"\.(language|text)_model\.", ".", name, count=1), try_suffixes=(".weight", ".bias")
        )
        if found is None:
            raise _not_covered(f"a {architecture.name} model with a tensor {name}")
        renamed[name] = found if found.endswith((".weight", ".bias")) else f"{found}.weight"
    return renamed


def _chat_template(target: Target) -> str:
    """llama.cpp's server takes only messages, so a model of plain text is handed the last one as it is."""
    if not target.prompting.answers_prompts:
        return "{{ messages[-1]['content'] }}"
    return as_one(target.prompting.chat_template(target.model_spec.vocabulary))


def _write(target: Target, path: Path, quant: str) -> Rows:
    """Write the file. Returns each tensor's first rows, to check it against."""
    import gguf

    model_spec, vocabulary = target.model_spec, target.model_spec.vocabulary
    skeleton, _, shapes, tensors = merge(load_mapped(model_spec), model_spec, torch.float32)
    architecture, towers = _architecture(model_spec), tuple(f"{name}." for name in tower_names(skeleton))
    renamed = _gguf_names((name for name in shapes if not name.startswith(towers)), architecture)
    extras = architecture.extra_tensors()
    layout = {renamed[name]: tuple(shapes[name]) for name in renamed}
    layout |= {name: tuple(values.shape) for name, values in extras.items()}
    own = (architecture.converted(name, values) for name, values in tensors if name in renamed)
    writer, content, samples = gguf.GGUFWriter(path, architecture.name), chain(own, extras.values()), {}
    try:
        writer.add_name(tokenizer.telling_name(Path(target.name).name, vocabulary))
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.describe(writer)
        tokenizer.describe(writer, vocabulary, target.prompting, gguf)
        writer.add_chat_template(_chat_template(target))
        writer.add_sampling_temp(0.0)  # The verdict is on greedy answers.
        kinds = {name: gguf.GGMLQuantizationType[_type_of(name, shape, quant)] for name, shape in layout.items()}
        for name, shape in layout.items():
            block, size = gguf.GGML_QUANT_SIZES[kinds[name]]
            writer.add_tensor_info(name, shape, np.dtype(np.float32), int(np.prod(shape)) // block * size, kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, values in zip(layout, content, strict=True):
            array = values.contiguous().numpy()
            samples[name] = array[:ROWS_CHECKED].copy()
            writer.write_tensor_data(gguf.quantize(array, kinds[name]))
    finally:
        writer.close()
    return samples


def _largest_error(path: Path, samples: Rows) -> float:
    import gguf

    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    errors = [
        np.linalg.norm(gguf.dequantize(stored[name].data[:ROWS_CHECKED], stored[name].tensor_type) - rows)
        / (np.linalg.norm(rows.astype(np.float64)) + 1e-12)
        if name in stored
        else np.inf
        for name, rows in samples.items()
    ]
    return float(np.max(errors))


def _convert(target: Target, path: Path, quant: str) -> float:
    if quant in OWN_TYPES:
        samples = _write(target, path, quant)
    else:
        full = path.with_name(f"f16-{path.name}")
        samples = _write(target, full, "F16")
        command = ["llama-quantize", str(full), str(path), quant]
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        full.unlink()
        if process.returncode:
            raise RunError(f"llama-quantize failed: {process.stderr.strip()[-300:]}. Try --quant Q8_0 or Q4_0.")
    if not (error := _largest_error(path, samples)) <= LARGEST_ERROR:
        cause = f"The GGUF's weights differ from the model's by {error:.0%}, so it was not kept."
        raise RunError(f"{cause} Try --quant F32.")
    return error


def export_gguf(target: Target, out: Path, quant: str) -> ExportReport:
    """Write a GGUF and its Modelfile. `out` is a file if it ends in .gguf, and otherwise a folder."""
    quant, is_file = quant.upper(), out.suffix == ".gguf"
    model = out if is_file else out / "model.gguf"
    choices = model.with_name("Modelfile"), model.with_suffix(".Modelfile")
    recipe = next((path for path in choices if not path.exists()), None)
    mmproj = model.with_name(f"mmproj-{model.name}") if has_mmproj(target.model_spec) else None
    if mmproj and mmproj.exists():
        raise InputError(short_path(mmproj), "exists already, and an export overwrites nothing.", "Pick a new name.")
    if recipe is None or re.search(r'[\n\r"]', model.name):
        cause = "no Modelfile can be written for that name."
        raise InputError(f"--out {out}", cause, "Pick another.", key="export.out")
    architecture, vocabulary = _architecture(target.model_spec), target.model_spec.vocabulary
    with staging_folder(out) if is_file else atomic_folder(out) as staging:
        error = _convert(target, Path(staging, model.name), quant)
        files = [each.name for each in (model, mmproj) if each]
        text = modelfile(files, target.prompting, vocabulary, architecture.name)
        Path(staging, recipe.name).write_text(text, encoding="utf-8")
        if mmproj:
            write_mmproj(target.model_spec, Path(staging, mmproj.name), quant)
        for path in filter(None, (recipe, mmproj, model)) if is_file else ():
            publish(Path(staging, path.name), path)
    warnings = architecture.warnings()
    if is_multimodal(target.model_spec.config) and not mmproj:
        warnings.append("The GGUF holds the model's text side alone.")
    report: ExportReport = {
        "file": str(model),
        "modelfile": str(recipe),
        "quant": quant,
        "bytes": model.stat().st_size,
        "weight_error": error,
        "warnings": warnings + modelfile_warnings(target.prompting, vocabulary, architecture.name),
    }
    return {**report, "mmproj": str(mmproj)} if mmproj else report
