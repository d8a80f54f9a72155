"""LoRA adapters, through PEFT."""

from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn

from luthier.recipe.schema import Lora


def linear_layers(network: Any) -> list[str]:
    """Every linear layer of the language model but its head, by the shortest names that mean only those."""
    head = network.get_output_embeddings()
    names = [
        name
        for name, module in network.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not head
        and not any(part in name for part in ("vision", "audio_tower", "multi_modal"))
        # Mamba's kernels read these weights directly, and would bypass an adapter.
        and not (
            name.endswith((".out_proj", ".dt_proj"))
            and hasattr(network.get_submodule(name.rpartition(".")[0]), "A_log")
        )
    ]
    leaves = {name.rpartition(".")[2] for name in names}
    same_leaf = [name for name, _ in network.named_modules() if name.rpartition(".")[2] in leaves]
    return sorted(leaves) if same_leaf == names else names


def add_lora(network: Any, settings: Lora) -> Any:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=linear_layers(network),
    )
    return get_peft_model(network, config)
