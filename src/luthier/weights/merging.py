"""Folding an adapter into its base, a tensor at a time. The base stays a memory map of its files throughout."""

import shutil
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from luthier.errors import InputError
from luthier.kernels.layers import dense_weight
from luthier.weights.adapter_files import attach_stored
from luthier.weights.loading import build_skeleton, decoder_blocks, load_network
from luthier.weights.model_spec import ModelSpec
from luthier.weights.origin import trained_quantization
from luthier.weights.tensor_files import (
    Unloaded,
    as_stored,
    copy_companions,
    promise_no_missing_head,
    release_pages,
    write_tensors,
)

COMPANIONS = ("generation_config.json", "luthier.json")


def load_mapped(model_spec: ModelSpec, weights: Path | None = None) -> Any:
    """The model as it was trained: with its adapter, and on 4-bit weights if it saw those."""
    adapter = model_spec.source.start_from
    quantization = trained_quantization(adapter)
    dtype = torch.float32 if quantization else None
    network = load_network(model_spec, dtype, torch.device("cpu"), weights=weights, quantization=quantization)
    return (attach_stored(network, adapter) if adapter else network).requires_grad_(False).eval()


def _with_lora(layer: Any, key: str, values: Tensor) -> Tensor:
    if key == "bias" and layer.lora_bias.get("default"):
        return values + layer.lora_B["default"].bias * layer.scaling["default"]
    if key != "weight":
        return values
    if "default" in layer.lora_embedding_A:
        down, up = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"]
    else:
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    transposed = not isinstance(layer.get_base_layer(), nn.Linear)
    merged = torch.addmm(values.T if transposed else values, up.float(), down.float(), alpha=layer.scaling["default"])
    if layer.use_dora.get("default"):
        merged *= (layer.lora_magnitude_vector["default"].weight / merged.norm(dim=1))[:, None]
    return merged.T if transposed else merged


def _effective(module: Any, key: str) -> Tensor:
    """One tensor of the plain module that `module` stands in for, in fp32."""
    if isinstance(module, ModulesToSaveWrapper):
        return _effective(module.modules_to_save["default"], key)
    if isinstance(module, TrainableTokensWrapper):
        tokens = module.token_adapter
        values = _effective(tokens.get_base_layer(), key)
        rows, trained = torch.tensor(tokens.token_indices["default"]), tokens.trainable_tokens_delta["default"]
        return values.index_copy(0, rows, trained.float()) if key == "weight" else values
    if isinstance(module, LoraLayer):
        if type(module).__name__ == "ParamWrapper":
            own = key == module.parameter_name
            return _effective(module.base_layer, key) + (module.get_delta_weight("default") if own else 0)
        return _with_lora(module, key, _effective(module.base_layer, key))
    stored = dense_weight(module) if key == "weight" else getattr(module, key)
    values = stored.to(torch.float32 if stored.is_floating_point() else stored.dtype, copy=True)
    release_pages([getattr(module, key)])
    return values


def _locate(network: Any, name: str) -> tuple[Any, str]:
    *path, key = name.split(".")
    for part in path:
        network = getattr(network, part)  # PEFT's wrappers pass on the names of what they wrap.
    return network, key


class Merged(NamedTuple):
    skeleton: Any
    config: Any
    shapes: dict[str, torch.Size]
    tensors: Iterator[tuple[str, Tensor]]


def merge(network: Any, model_spec: ModelSpec, dtype: torch.dtype) -> Merged:
    inner = network.get_base_model() if hasattr(network, "peft_config") else network
    skeleton = build_skeleton(model_spec)
    config, shapes = deepcopy(skeleton.config), {name: each.shape for name, each in skeleton.state_dict().items()}
    distinct = {name for name, _ in (*skeleton.named_parameters(), *skeleton.named_buffers())}
    tables = [inner.get_input_embeddings(), inner.get_output_embeddings()]
    if len(distinct & set(shapes)) < len(shapes) and not torch.equal(*(_effective(each, "weight") for each in tables)):
        distinct = set(shapes)  # The adapter changed one of two tied tables, so both are written.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name in (name for name in shapes if name in distinct):
            module, key = _locate(inner, name)
            values = _effective(module, key)
            # bitsandbytes holds GPT-2's transposed layers as ordinary ones.
            is_conv = type(_locate(skeleton, name)[0]).__name__ == "Conv1D" and key == "weight"
            base = module.get_base_layer() if isinstance(module, LoraLayer) else module
            values = values.T if is_conv and isinstance(base, nn.Linear) else values
            values = values.to(dtype) if values.is_floating_point() else values
            if not values.isfinite().all():
                raise InputError(name, f"has values that {dtype} cannot hold.", "Export with --dtype bf16 or fp32.")
            yield name, values

    config.dtype, config.architectures = dtype, [type(skeleton).__name__]
    vars(config).pop("quantization_config", None)
    return Merged(skeleton, config, {name: shape for name, shape in shapes.items() if name in distinct}, tensors())


def _whole_config(text: Any, model_spec: ModelSpec) -> Any:
    config = deepcopy(model_spec.config)
    config.text_config, config.dtype, config.tie_word_embeddings = text, text.dtype, text.tie_word_embeddings
    text.architectures = None
    vars(config).pop("quantization_config", None)
    return config


def write_merged(network: Any, model_spec: ModelSpec, folder: Path, dtype: torch.dtype) -> list[str]:
    """Write the whole model in its checkpoint's layout, but for its tokenizer. Returns the tensors left out."""
    skeleton, config, shapes, tensors = merge(network, model_spec, dtype)
    unloaded = Unloaded(skeleton, model_spec)
    write_tensors(folder, "model", unloaded.after(as_stored(tensors, network, skeleton, model_spec), dtype))
    has_towers = all(name.startswith("mtp.") for name in unloaded.left_out)
    config = _whole_config(config, model_spec) if model_spec.loads_text_alone(skeleton) and has_towers else config
    promise_no_missing_head(config, [*shapes, *unloaded.names])
    config.save_pretrained(folder)
    network.generation_config.to_json_file(folder / "generation_config.json")
    for name in COMPANIONS:
        if (source := Path(model_spec.source.start_from or model_spec.source.name, name)).is_file():
            shutil.copyfile(source, folder / name)
    copy_companions(model_spec, folder, config)
    return unloaded.left_out


@torch.no_grad()
def mapped_logits(network: Any, tokens: Sequence[int]) -> Tensor:
    """The logits of some tokens, in fp32, with one decoder block in memory at a time."""
    stored: dict[nn.Parameter, Tensor] = {}

    def widen(parameters: Sequence[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter.is_floating_point():
                stored[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(parameters: Sequence[nn.Parameter]) -> None:
        for parameter in (each for each in parameters if each in stored):
            parameter.data = stored.pop(parameter)
            release_pages([parameter])

    blocks = decoder_blocks(network)
    hooks = [block.register_forward_pre_hook(lambda block, _: widen(list(block.parameters()))) for block in blocks]
    hooks += [block.register_forward_hook(lambda block, *_: restore(list(block.parameters()))) for block in blocks]
    widen(list(set(network.parameters()) - {each for block in blocks for each in block.parameters()}))
    try:
        return network(input_ids=torch.tensor([list(tokens)]), use_cache=False).logits[0].float()
    finally:
        restore(list(stored))
        for hook in hooks:
            hook.remove()
