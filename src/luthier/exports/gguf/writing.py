"""Writing a GGUF tensor by tensor, and reading it back to check it."""

import re
import shutil
import subprocess
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from luthier.errors import InputError, RunError, require
from luthier.exports.gguf import architecture, tokenizer
from luthier.exports.gguf.chat_template import chat_template
from luthier.exports.gguf.modelfile import modelfile
from luthier.generation.frames import tool_frame_of
from luthier.generation.target import Target
from luthier.runs.results import ExportReport
from luthier.storage import atomic_folder, publish, staging_folder
from luthier.weights.blueprint import Blueprint
from luthier.weights.merging import load_mapped, merge

OWN_TYPES = ("F32", "F16", "Q8_0", "Q4_0")
K_QUANTS = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K")
BLOCK, ROWS_CHECKED, LARGEST_ERROR = 32, 8, 0.5
Rows = dict[str, NDArray[np.float32]]


def require_convertible(blueprint: Blueprint, quant: str) -> None:
    require("gguf", "Writing GGUF", "gguf")
    if quant.upper() not in OWN_TYPES + K_QUANTS:
        raise InputError(f"--quant {quant}", f"should be one of {', '.join(OWN_TYPES + K_QUANTS)}.", key="export.quant")
    if quant.upper() in K_QUANTS and not shutil.which("llama-quantize"):
        cause = "needs llama.cpp's llama-quantize on the PATH."
        raise InputError(f"--quant {quant}", cause, "Install it, or use Q8_0 or Q4_0.", key="export.quant")
    obstacle = architecture.unsupported(blueprint.config) or (
        None if tokenizer.kind_of(blueprint.vocabulary) else "this tokenizer"
    )
    if obstacle:
        raise InputError(
            cause=f"--to gguf covers Llama, Mistral, Qwen2 and Qwen3, but not {obstacle}.",
            fix="Export with --to merged --out DIR, then run in a llama.cpp checkout: python convert_hf_to_gguf.py "
            "DIR --outfile model.gguf",
        )


def _type_of(name: str, shape: tuple[int, ...], quant: str) -> str:
    if len(shape) == 1 or quant == "F32":
        return "F32"
    if shape[-1] % BLOCK:
        return "F16"
    return "Q8_0" if quant == "Q4_0" and name in ("token_embd.weight", "output.weight") else quant


def _write(target: Target, path: Path, quant: str) -> Rows:
    """Write the file. Returns each tensor's first rows, to check it against."""
    import gguf

    blueprint, vocabulary = target.blueprint, target.blueprint.vocabulary
    config, shapes, tensors = merge(load_mapped(blueprint), blueprint, torch.float32)
    family = architecture.FAMILIES[config.model_type]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    renamed = {name: names.get_name(name, try_suffixes=(".weight", ".bias")) for name in shapes}
    layout = {str(renamed[name]): tuple(shape) for name, shape in shapes.items()}
    content: Iterator[torch.Tensor] = (architecture.in_gguf_order(name, values, config) for name, values in tensors)
    if (divisors := architecture.rope_divisors(config)) is not None:
        layout["rope_freqs.weight"], content = tuple(divisors.shape), chain(content, [divisors])
    writer, samples = gguf.GGUFWriter(path, family), {}
    try:
        writer.add_name(Path(target.name).name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        architecture.describe(writer, config, gguf)
        tokenizer.describe(writer, vocabulary, target.prompting, gguf)
        writer.add_chat_template(chat_template(target.prompting, vocabulary))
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
        / (np.linalg.norm(rows) + 1e-12)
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
        process = subprocess.run(
            ["llama-quantize", full, path, quant], capture_output=True, text=True, errors="replace", check=False
        )
        full.unlink()
        if process.returncode:
            raise RunError(f"llama-quantize failed: {process.stderr.strip()[-300:]}. Try --quant Q8_0 or Q4_0.")
    if not (error := _largest_error(path, samples)) <= LARGEST_ERROR:
        raise RunError(
            f"The GGUF's weights differ from the model's by {error:.0%}, so it was not kept. Try --quant F32."
        )
    return error


def _warnings(target: Target) -> list[str]:
    warnings = []
    if window := architecture.sliding_window(target.blueprint.config):
        warnings.append(f"llama.cpp has no sliding window for this family, so the context is set to {window:,} tokens.")
    if target.prompting.style == "chat" and not tool_frame_of(target.prompting, target.blueprint.vocabulary):
        warnings.append("The Modelfile cannot write tools as this chat template does, so it has none. llama.cpp can.")
    return warnings


def export_gguf(target: Target, out: Path, quant: str) -> ExportReport:
    """Write a GGUF and its Modelfile. `out` is a file if it ends in .gguf, and otherwise a folder."""
    quant, is_file = quant.upper(), out.suffix == ".gguf"
    model = out if is_file else out / "model.gguf"
    recipe = next(
        (path for path in (model.with_name("Modelfile"), model.with_suffix(".Modelfile")) if not path.exists()), None
    )
    if recipe is None or re.search(r'[\n\r"]', model.name):
        cause = "no Modelfile can be written for that name."
        raise InputError(f"--out {out}", cause, "Pick another.", key="export.out")
    with staging_folder(out) if is_file else atomic_folder(out) as staging:
        error = _convert(target, Path(staging, model.name), quant)
        Path(staging, recipe.name).write_text(
            modelfile(model.name, target.prompting, target.blueprint.vocabulary), encoding="utf-8"
        )
        for path in (recipe, model) if is_file else ():
            publish(Path(staging, path.name), path)
    return {
        "file": str(model),
        "modelfile": str(recipe),
        "quant": quant,
        "bytes": model.stat().st_size,
        "weight_error": error,
        "warnings": _warnings(target),
    }
