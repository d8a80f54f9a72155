"""Several adapters on one copy of their base model's weights."""

from copy import deepcopy
from typing import Any

from torch import nn

from luthier.weights.adapter_files import read_adapter_weights


def copy_sharing_weights(network: Any, adapter: str | None) -> Any:
    """A network for `adapter` to be attached to. It has its own tensors only where the adapter may overwrite them."""
    overwrites = adapter is not None and not all(".lora_" in name for name in read_adapter_weights(adapter))
    tables = {id(layer.weight) for layer in (network.get_input_embeddings(), network.get_output_embeddings())}
    shared: dict[int, Any] = {}
    for parameter in network.parameters():
        if type(parameter) is not nn.Parameter:  # It is quantized, and carries its own state.
            shared[id(parameter)] = parameter
        elif not (overwrites and (parameter.ndim == 1 or id(parameter) in tables)):
            shared[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False)
    return deepcopy(network, shared)
