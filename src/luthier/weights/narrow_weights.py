"""A frozen model that computes in fp32, with its matrices left in the 16 bits of their files.

Widening loses nothing, so the results are those of the model loaded in fp32, in half the memory. Each use pays for a
copy, which is little beside a pack's products but would slow generation several times.
"""

from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from luthier.kernels.layers import Widened, is_linear
from luthier.recipe.resolved import ResolvedRuntime
from luthier.recipe.schema import Quantization
from luthier.weights.adapter_files import stored_config
from luthier.weights.model_spec import ModelSpec

STORED_AS = {torch.bfloat16: "BF16", torch.float16: "F16"}


def _matrix_layers(network: Any) -> list[Any]:
    """The layers to widen on use. Stacks of experts are left out: each expert would widen them all."""
    return [module for module in network.modules() if is_linear(module) or isinstance(module, nn.Embedding)]


def can_stay_narrow(model_spec: ModelSpec, runtime: ResolvedRuntime, quantization: Quantization | None) -> bool:
    if runtime.floats != "fp32" or runtime.device_map or quantization or model_spec.stored_quantization:
        return False
    adapter = model_spec.source.start_from
    # Starts such as PiSSA's rewrite the base's weights, which would then be rounded.
    rewrites_base = adapter and stored_config(adapter).init_lora_weights not in (True, False, "gaussian")
    return model_spec.config.dtype in STORED_AS and not rewrites_base


def narrow_bytes(skeleton: Any) -> int:
    """The memory for 16-bit weights, with room to widen the largest."""
    matrices = {layer.weight for layer in _matrix_layers(skeleton)}
    stored = sum(each.numel() * (2 if each in matrices else 4) for each in skeleton.parameters())
    return int(stored + 4 * max((each.numel() for each in matrices), default=0))


def was_loaded_unrounded(network: Any, model_spec: ModelSpec) -> bool:
    """Whether the files hold no tensor in more bits than the config's type, to which loading rounds."""
    kinds = set()
    for path in model_spec.folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (it is not iterable)
    return {kind for kind in kinds if "F" in kind} == {STORED_AS.get(network.dtype)}


def _look_up(table: Tensor, tokens: Tensor) -> Tensor:
    return nn.functional.embedding(tokens, table).float()


def widen_on_use(network: Any) -> None:
    """Make each layer's `weight` fp32 whenever it is read. Nothing may write to it afterwards."""
    layers = [layer for layer in _matrix_layers(network) if layer.weight.dtype in STORED_AS]
    matrices = {layer.weight for layer in layers}
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.dtype in STORED_AS and tensor not in matrices:
            tensor.data = tensor.data.float()
    for layer in layers:
        if type(layer) is nn.Embedding and layer.max_norm is None:
            layer.forward = partial(_look_up, layer.weight)  # type: ignore[method-assign]
        register_parametrization(layer, "weight", Widened(), unsafe=True)
