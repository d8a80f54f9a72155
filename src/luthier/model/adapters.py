"""LoRA adapters, through PEFT."""

import re
from dataclasses import fields
from typing import Any

from peft import LoraConfig
from torch import nn

from luthier.errors import InputError, did_you_mean
from luthier.recipe.resolved import ResolvedLora
from luthier.recipe.schema import Lora
from luthier.weights.model_spec import ModelSpec
from luthier.weights.towers import tower_names

OWN_KEYS = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout", "use_rslora": "rslora", "use_dora": "dora"}
OWN_KEYS |= {key: key for key in ("bias", "target_modules", "modules_to_save")} | {
    "trainable_token_indices": "train_tokens"
}


def linear_layers(network: Any) -> list[str]:
    """Every linear layer of the language model but its head, by the shortest names that mean only those."""
    head, towers = network.get_output_embeddings(), tuple(f"{name}." for name in tower_names(network))
    names = [
        name
        for name, module in network.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not head
        and not f"{name}.".startswith(towers)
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


def _name_of(network: Any, module: nn.Module) -> str:
    return next(str(name) for name, each in network.named_modules() if each is module)


def trained_rows(settings: Lora, model_spec: ModelSpec) -> list[int]:
    rows, known = set(model_spec.new_rows), model_spec.vocabulary.tokenizer.get_vocab() if settings.train_tokens else {}
    for token in settings.train_tokens:
        row = token if isinstance(token, int) else known.get(token)
        if row is None or row >= model_spec.vocabulary.size:
            cause = f"the vocabulary has no token {token!r}."
            raise InputError("lora.train_tokens", cause, "Add it with model.add_tokens.", key="lora.train_tokens")
        rows.add(row)
    return sorted(rows)


def _require_modules(network: Any, names: tuple[str, ...], key: str) -> None:
    """Refuse a name that matches no module. PEFT is content if any one matches."""
    present = [name for name, _ in network.named_modules()]
    for name in names:
        if not any(f".{each}".endswith(f".{name}") for each in present):
            leaves = {each.rpartition(".")[2] for each in present}
            hint = did_you_mean(name, leaves) or f" Its linear layers are: {', '.join(linear_layers(network)[:12])}."
            raise InputError(f"lora.{key}", f"the model has no module {name!r}.", hint, key=f"lora.{key}")


def _matching_layers(network: Any, pattern: str) -> list[str]:
    names = [name for name, _ in network.named_modules()]
    if matching := [name for name in names if re.fullmatch(pattern, name)]:
        return matching
    example = next(name for name in names if f".{name}".endswith(f".{linear_layers(network)[0]}"))
    cause = f"matches no module's whole name, such as {example}."
    raise InputError("lora.target_pattern", cause, "Correct it.", key="lora.target_pattern")


def lora_config(network: Any, settings: ResolvedLora, model_spec: ModelSpec) -> Any:
    known = [field.name for field in fields(LoraConfig)]
    for key in settings.options:
        if key in OWN_KEYS or key not in known:
            hint = f" Set lora.{OWN_KEYS[key]} instead." if key in OWN_KEYS else did_you_mean(key, known)
            raise InputError(f"lora.options.{key}", "is not passed on to PEFT.", hint, key="lora.options")
    targets = () if settings.target_modules == ("all-linear",) else settings.target_modules
    _require_modules(network, targets, "target_modules")
    if settings.target_pattern:
        targets = tuple(_matching_layers(network, settings.target_pattern))
    _require_modules(network, settings.modules_to_save, "modules_to_save")
    embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
    tied = head is not None and head.weight is embedding.weight
    tables = [_name_of(network, table) for table in (embedding, head) if table is not None]
    saved = [name for name in tables if any(f".{name}".endswith(f".{each}") for each in settings.modules_to_save)]
    rows = trained_rows(settings, model_spec)
    # Gemma 3's idle tower adapters draw random numbers, without which its stored recipes would not repeat.
    towers = tower_names(network) if targets and network.config.model_type != "gemma3" else []
    by_row = [] if tied and saved else [name for name in tables[: 1 if tied else 2] if name not in saved and rows]
    return LoraConfig(
        **{
            "task_type": "CAUSAL_LM",
            "revision": model_spec.revision,
            "r": settings.rank,
            "lora_alpha": settings.alpha,
            "lora_dropout": settings.dropout,
            "target_modules": list(targets) or linear_layers(network),
            "modules_to_save": list(settings.modules_to_save) or None,
            "trainable_token_indices": dict.fromkeys(by_row, rows) or None,
            "ensure_weight_tying": bool(tied and saved),
            "exclude_modules": f"({'|'.join(map(re.escape, towers))})\\..*" if towers else None,
            "bias": settings.bias,
            "use_rslora": settings.rslora,
            "use_dora": settings.dora,
            **settings.options,
        }
    )
