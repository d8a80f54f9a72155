"""Writing a model as plain PEFT or Transformers would. Every rank calls this, and the first one writes."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from luthier.model.root import Model
from luthier.model.sharding import whole
from luthier.recipe.schema import Quantization
from luthier.storage import write_json
from luthier.weights.adapter_files import StackedFactor
from luthier.weights.origin import BASE_FILE, BASE_VERSION
from luthier.weights.tensor_files import copy_companions, promise_no_missing_head, write_tensors
from luthier.weights.towers import named_for_both

ADAPTER_FILE = "adapter_model.safetensors"


def _adapter_state(model: Model) -> dict[str, Tensor]:
    state = {
        name: whole(parameter)
        for name, parameter in model.network.named_parameters(remove_duplicate=False)
        if parameter.requires_grad or ".lora_" in name
    }
    for name, module in model.network.named_modules():
        if isinstance(module, StackedFactor):
            state[f"{name}.weight"] = torch.cat([module.frozen.cpu(), state.pop(f"{name}.own")], module.rank_axis)
    return {name: tensor.clone() for name, tensor in state.items()}


def _gathered_state(model: Model) -> Iterator[tuple[str, Tensor]]:
    distinct = {name for name, _ in (*model.network.named_parameters(), *model.network.named_buffers())}
    return ((name, whole(tensor)) for name, tensor in model.network.state_dict().items() if name in distinct)


def _save_weights(model: Model, folder: Path, quantization: Quantization | None) -> None:
    network, leads = model.network, model.world.leads
    if network is not model.transformer:
        state = _adapter_state(model)
        if leads:
            network.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
            if model.model_spec.loads_text_alone(network):
                save_file(named_for_both(load_file(folder / ADAPTER_FILE)), folder / ADAPTER_FILE, {"format": "pt"})
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's model card is a form with nothing filled in.
            notes = {
                "config": model.model_spec.source.config,
                "quantization": quantization and quantization.model_dump(),
            }
            write_json(folder / BASE_FILE, {"version": BASE_VERSION, **notes, "base_digest": model.base_digest})
        return
    promise_no_missing_head(network.config, (name for name, _ in network.named_parameters()))
    if model.sharded:
        write_tensors(folder, "model", _gathered_state(model), write=leads)
        if leads:
            network.config.dtype = torch.float32
            network.config.save_pretrained(folder)
    elif leads:
        network.save_pretrained(folder)


def save_model(model: Model, folder: Path, stop_tokens: Sequence[int], quantization: Quantization | None) -> None:
    try:
        with model.using(model.paths._replace(tree=False)):
            _save_weights(model, folder, quantization)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    if model.world.leads:
        copy_companions(model.model_spec, folder, model.transformer.config)
        generation = deepcopy(model.transformer.generation_config)
        own_stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        stops = dict.fromkeys([*stop_tokens, *own_stops])
        generation.eos_token_id = [token for token in stops if token is not None] or None
        generation._from_model_config = False
        generation.to_json_file(folder / "generation_config.json")
