"""Building the root module: loading weights, and making the right ones trainable, in full or through LoRA."""

import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig

from luthier.errors import InputError, did_you_mean
from luthier.hardware.devices import DTYPES
from luthier.hardware.world import World
from luthier.kernels.layers import is_linear
from luthier.model.root import Model
from luthier.model.sharding import shard
from luthier.recipe.resolved import ResolvedLora, ResolvedRecipe, ResolvedRuntime
from luthier.recipe.schema import Lora, Quantization
from luthier.storage import digest, weights_digest
from luthier.weights import narrow_weights
from luthier.weights.adapter_files import Outline, attach, attach_stored, copy_sharing_weights, stack, stored_config
from luthier.weights.loading import Start, build_skeleton, load_network, unround_buffers
from luthier.weights.model_spec import ModelSpec
from luthier.weights.new_tokens import untrained_rows
from luthier.weights.quantization import start_from_rounding_error
from luthier.weights.towers import freeze_towers, tower_names

OWN_KEYS = {"r": "rank", "lora_alpha": "alpha", "lora_dropout": "dropout", "use_rslora": "rslora", "use_dora": "dora"}
OWN_KEYS |= {key: key for key in ("bias", "target_modules", "modules_to_save")}
OWN_KEYS["trainable_token_indices"] = "train_tokens"


def linear_layers(network: Any) -> list[str]:
    """Every linear layer of the language model but its head, by the shortest names that mean only those."""
    head, towers = network.get_output_embeddings(), tuple(f"{name}." for name in tower_names(network))

    def can_adapt(name: str) -> bool:
        if f"{name}.".startswith(towers) or any(part in name for part in ("vision", "audio_tower", "multi_modal")):
            return False
        # Mamba's kernels read these weights directly, and would bypass an adapter.
        parent = network.get_submodule(name.rpartition(".")[0])
        return not (name.endswith((".out_proj", ".dt_proj")) and hasattr(parent, "A_log"))

    names = [name for name, each in network.named_modules() if is_linear(each) and each is not head and can_adapt(name)]
    leaves = {name.rpartition(".")[2] for name in names}
    same_leaf = [name for name, _ in network.named_modules() if name.rpartition(".")[2] in leaves]
    return sorted(leaves) if same_leaf == names else names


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
    names = {module: name for name, module in network.named_modules()}
    tables = [names[table] for table in (embedding, head) if table is not None]
    saved = [name for name in tables if any(f".{name}".endswith(f".{each}") for each in settings.modules_to_save)]
    rows = trained_rows(settings, model_spec)
    # Gemma 3's idle tower adapters draw random numbers, without which its stored recipes would not repeat.
    towers = tower_names(network) if targets and network.config.model_type != "gemma3" else []
    by_row = [] if tied and saved else [name for name in tables[: 1 if tied else 2] if name not in saved and rows]
    arguments = {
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
    }
    return LoraConfig(**arguments | settings.options)


def training_skeleton(recipe: ResolvedRecipe, model_spec: ModelSpec) -> Any:
    if recipe.method == "full":
        return freeze_towers(build_skeleton(model_spec))
    return build_skeleton(model_spec, lambda network: lora_config(network, recipe.lora, model_spec))


def _outlines(recipe: ResolvedRecipe, model_spec: ModelSpec, adapter: Path) -> tuple[Outline, Outline]:
    earlier = build_skeleton(model_spec, lambda _: stored_config(adapter))
    return Outline.of(earlier), Outline.of(training_skeleton(recipe, model_spec))


def way_to_continue(recipe: ResolvedRecipe, model_spec: ModelSpec, adapter: Path) -> str:
    if recipe.method == "full":
        return "merge"
    earlier, new = _outlines(recipe, model_spec, adapter)
    if earlier == new:
        return "continue"
    return "stack" if earlier.plain and new.plain and earlier.rows in (None, new.rows) else "merge"


def _adapt(network: Any, recipe: ResolvedRecipe, model_spec: ModelSpec, start: Start) -> Any:
    config = lora_config(network, recipe.lora, model_spec)
    config.revision = None if start.weights else config.revision
    if start.adapter is None:
        adapted = attach(network, config)
        if recipe.lora.loftq:
            original = load_network(model_spec, None, torch.device("cpu"), weights=start.weights)
            start_from_rounding_error(adapted, original)
        return adapted
    earlier, new = _outlines(recipe, model_spec, start.adapter)
    if earlier != new:
        return stack(network, config, start.adapter, earlier.layout, new.layout)
    return attach_stored(network, start.adapter, config)


def _frozen_untrained_rows(
    network: Any, recipe: ResolvedRecipe, model_spec: ModelSpec, used: Sequence[int]
) -> list[str]:
    trains_table = any(word in name for name in recipe.lora.modules_to_save for word in ("embed", "wte"))
    if recipe.method == "full" or trains_table:
        return []
    trained = set(trained_rows(recipe.lora, model_spec))
    rows = [row for row in untrained_rows(network, model_spec.vocabulary, used) if row not in trained]
    names = ", ".join(model_spec.vocabulary.decode([row]) for row in rows[:5])
    setting = f"'lora.train_tokens={rows}'" if len(rows) <= 20 else f"model.vocab_size={model_spec.vocabulary.size}"
    notice = f"The data uses {len(rows):,} tokens whose embeddings look untrained and are frozen ({names})."
    return [f"{notice} Train them with --set {setting}"] if rows else []


def build_model(
    recipe: ResolvedRecipe,
    model_spec: ModelSpec,
    world: World,
    start: Start | None = None,
    used_tokens: Sequence[int] = (),
) -> tuple[Model, list[str]]:
    """A model to train, and notices about it. An adapter in `start` must be one that needs no merging."""
    runtime, start = recipe.runtime, start or Start()
    assert isinstance(runtime, ResolvedRuntime), "the plan resolves the runtime"
    quantization = recipe.applied_quantization
    sharded = runtime.shard and world.size > 1
    dtype = torch.float32 if recipe.method == "full" else DTYPES[runtime.floats]
    placement = (None, torch.device("cpu")) if sharded and not quantization else (dtype, world.device)
    network = load_network(model_spec, *placement, weights=start.weights, quantization=quantization, runtime=runtime)
    if sharded and dtype == torch.float32:
        unround_buffers(network, model_spec)
    notices = _frozen_untrained_rows(network, recipe, model_spec, used_tokens)
    torch.manual_seed(recipe.training.seed)
    network = freeze_towers(network) if recipe.method == "full" else _adapt(network, recipe, model_spec, start)
    model = Model(network, model_spec, runtime, world)
    base = start.weights or Path(model_spec.source.name)
    model.base_digest = weights_digest(base) if recipe.method != "full" and base.is_dir() else None
    model.neftune_alpha = recipe.training.neftune_alpha
    if runtime.activation_checkpointing and not model.recompute_activations():
        notices.append("This model does not support activation checkpointing.")
    if sharded:
        shard(model)
    return model, notices


def _load_narrow(model_spec: ModelSpec, device: torch.device) -> Any | None:
    network = load_network(model_spec, None, device)
    if not narrow_weights.was_loaded_unrounded(network, model_spec):
        return None
    unround_buffers(network, model_spec)
    return network


class Frozen(NamedTuple):
    """How to load a model that is not trained."""

    model_spec: ModelSpec
    runtime: ResolvedRuntime
    device: torch.device
    quantization: Quantization | None

    @property
    def base_key(self) -> str:
        """Equal for models that can share their base's weights. 8-bit layers change theirs as they run."""
        model_spec, quantization = self.model_spec, self.quantization
        is_unshared = model_spec.is_quantized or (quantization and quantization.bits == 8)
        weights = [model_spec.source.name, model_spec.revision, model_spec.source.config, model_spec.vocabulary.size]
        return digest([weights, self.runtime.floats, repr(quantization), is_unshared and id(model_spec)])


def build_on_shared_base(way: Frozen, bases: dict[str, Any]) -> Model:
    """A frozen model whose base's weights are loaded into `bases`, unless they are there."""
    model_spec, runtime, device, quantization = way
    if way.base_key not in bases:
        dtype = DTYPES[runtime.floats]
        bases[way.base_key] = load_network(model_spec, dtype, device, quantization=quantization, runtime=runtime)
    network = copy_sharing_weights(bases[way.base_key], model_spec.source.start_from)
    if model_spec.source.start_from:
        network = attach_stored(network, model_spec.source.start_from)
    return Model(network.requires_grad_(False), model_spec, runtime, World(device)).eval()


def build_frozen(
    model_spec: ModelSpec,
    runtime: ResolvedRuntime,
    device: torch.device,
    quantization: Quantization | None,
    *,
    generates: bool = True,
) -> Model:
    """A model to evaluate, talk to or learn from, with its adapter if it has one."""
    tries_narrow = not generates and narrow_weights.can_stay_narrow(model_spec, runtime, quantization)
    narrow = _load_narrow(model_spec, device) if tries_narrow else None
    dtype = DTYPES[runtime.floats]
    network = narrow or load_network(model_spec, dtype, device, quantization=quantization, runtime=runtime)
    if model_spec.source.start_from:
        network = attach_stored(network, model_spec.source.start_from)
    network.requires_grad_(False)
    if narrow:
        narrow_weights.widen_on_use(network)
    return Model(network, model_spec, runtime, World(device)).eval()
