"""Loading weights and making the right ones trainable."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM

from luthier.errors import InputError, first_line, hub_refusal
from luthier.kernels.hardware import DTYPES
from luthier.model import adapters, narrow_weights, stacking
from luthier.model.blueprint import Blueprint
from luthier.model.new_tokens import grow_tables, untrained_rows
from luthier.model.offline import has_cached_weights
from luthier.model.quantization import make_trainable_through, quantization_config, start_from_rounding_error
from luthier.model.root import Model
from luthier.model.sharding import shard
from luthier.model.world import World
from luthier.recipe.schema import Quantization, Recipe, Runtime
from luthier.storage import weights_digest


class Start(NamedTuple):
    """The weights that a stage begins with."""

    weights: Path | None = None
    """A full model in place of the blueprint's base."""
    adapter: Path | None = None


def _attention(blueprint: Blueprint) -> str | None:
    # SDPA would silently leave out a soft cap on attention scores.
    capped = getattr(blueprint.text_config, "attn_logit_softcapping", None)
    return blueprint.spec.attention or ("eager" if capped else None)


def _placement(device: torch.device, runtime: Runtime | None) -> dict[str, Any]:
    if runtime is None or runtime.device_map is None:
        return {"device_map": {"": device}}
    limits = {int(key) if str(key).isdigit() else key: value for key, value in (runtime.max_memory or {}).items()}
    return {"device_map": runtime.device_map, "max_memory": limits or None}


def load_network(
    blueprint: Blueprint,
    dtype: torch.dtype | None,
    device: torch.device,
    *,
    weights: Path | None = None,
    quantization: Quantization | None = None,
    runtime: Runtime | None = None,
) -> Any:
    """On the CPU and without a `dtype`, the weights stay a memory map of their files."""
    spec, name = blueprint.spec, str(weights or blueprint.spec.name)
    options = _placement(device, runtime)
    if quantization and (weights or not blueprint.is_quantized):
        options["quantization_config"] = quantization_config(quantization, dtype or torch.float32)
    try:
        config = (
            AutoConfig.from_pretrained(name, trust_remote_code=spec.trust_remote_code) if weights else blueprint.config
        )
        network, report = AutoModelForCausalLM.from_pretrained(
            name,
            config=deepcopy(config),
            revision=None if weights else blueprint.revision,
            local_files_only=blueprint.is_offline and has_cached_weights(name, blueprint.revision),
            dtype=dtype or "auto",
            attn_implementation=_attention(blueprint),
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            use_kernels=False,  # They are code from the Hub, and `train()` would put them over the fused layers.
            **options,
        )
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # The Hub client and each file format raise their own.
        cause = None if Path(name).is_dir() else hub_refusal(error, "model")
        cause = cause or f"its weights cannot be loaded ({first_line(error)}). Check the files."
        raise InputError(f"{name}: {cause}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name}: has no weights for {missing[0]} and {len(missing) - 1} others. Check the files.")
    if any(parameter.is_meta for parameter in network.parameters()):
        raise InputError("runtime.device_map: part of the model does not fit. Raise max_memory, or use --method qlora.")
    make_trainable_through(network, dtype or torch.float32)
    if not weights:
        grow_tables(network, blueprint.vocabulary.size, blueprint.new_rows)
    return network


def _unround_buffers(network: Any, blueprint: Blueprint) -> None:
    """A model loaded in 16 bits has rounded the constants that it computes, such as Gemma's embedding scale."""
    rounded = [name for name, each in network.named_non_persistent_buffers() if each.dtype in narrow_weights.STORED_AS]
    if rounded:
        with init_empty_weights(include_buffers=False):
            exact = AutoModelForCausalLM.from_config(
                deepcopy(network.config), dtype=torch.float32, trust_remote_code=blueprint.spec.trust_remote_code
            )
        for name in rounded:
            buffer = network.get_buffer(name)
            buffer.data = exact.get_buffer(name).to(buffer.device)


def build_skeleton(blueprint: Blueprint, configure: Callable[[Any], Any] | None = None) -> Any:
    """The network with shapes but no weights, to count parameters and to find wrong settings early."""
    config = deepcopy(blueprint.config)
    config.get_text_config().vocab_size = blueprint.vocabulary.size
    with torch.device("meta"):
        try:
            network = AutoModelForCausalLM.from_config(
                config, attn_implementation=_attention(blueprint), trust_remote_code=blueprint.spec.trust_remote_code
            )
        except Exception as error:  # Each architecture validates in its own way.
            raise InputError(
                f"{blueprint.spec.name}: cannot be built with these model settings ({first_line(error)})."
            ) from None
        if configure is None:
            return network
        lora = configure(network)
        wanted, lora.init_lora_weights = lora.init_lora_weights, True  # Other starts need real weights.
        adapted = adapters.attach(network, lora)
        lora.init_lora_weights = wanted
        return adapted


def training_skeleton(recipe: Recipe, blueprint: Blueprint) -> Any:
    if recipe.method == "full":
        return build_skeleton(blueprint)
    return build_skeleton(blueprint, lambda network: adapters.lora_config(network, recipe.lora, blueprint))


def _outlines(recipe: Recipe, blueprint: Blueprint, adapter: Path) -> tuple[stacking.Outline, stacking.Outline]:
    earlier = build_skeleton(blueprint, lambda _: adapters.stored_config(adapter))
    return stacking.Outline.of(earlier), stacking.Outline.of(training_skeleton(recipe, blueprint))


def how_to_go_on(recipe: Recipe, blueprint: Blueprint, adapter: Path) -> str:
    return "merge" if recipe.method == "full" else stacking.how_to_go_on(*_outlines(recipe, blueprint, adapter))


def _adapt(network: Any, recipe: Recipe, blueprint: Blueprint, start: Start) -> Any:
    config = adapters.lora_config(network, recipe.lora, blueprint)
    config.revision = None if start.weights else config.revision
    if start.adapter is None:
        adapted = adapters.attach(network, config)
        if recipe.lora.loftq:
            start_from_rounding_error(
                adapted, load_network(blueprint, None, torch.device("cpu"), weights=start.weights)
            )
        return adapted
    earlier, new = _outlines(recipe, blueprint, start.adapter)
    if earlier != new:
        return stacking.stack(network, config, start.adapter, earlier.layout, new.layout)
    adapted = adapters.attach(network, config)
    adapters.load_adapter_weights(adapted, adapters.read_adapter_weights(start.adapter), start.adapter)
    return adapted


def _frozen_untrained_rows(network: Any, recipe: Recipe, blueprint: Blueprint, used: Sequence[int]) -> list[str]:
    if recipe.method == "full" or any(
        word in name for name in recipe.lora.modules_to_save for word in ("embed", "wte")
    ):
        return []
    trained = set(adapters.trained_rows(recipe.lora, blueprint))
    rows = [row for row in untrained_rows(network, blueprint.vocabulary, used) if row not in trained]
    names = ", ".join(blueprint.vocabulary.decode([row]) for row in rows[:5])
    fix = (
        f"--set 'lora.train_tokens={rows}'"
        if len(rows) <= 20
        else f"--set model.vocab_size={blueprint.vocabulary.size}"
    )
    return [
        f"The data uses {len(rows):,} tokens whose embeddings look untrained and are frozen "
        f"({names}). Train them with {fix}"
    ] * bool(rows)


def build_model(
    recipe: Recipe, blueprint: Blueprint, world: World, start: Start | None = None, used_tokens: Sequence[int] = ()
) -> tuple[Model, list[str]]:
    """A model to train, and notices about it. An adapter in `start` must be one that needs no merging."""
    runtime, start = recipe.runtime, start or Start()
    quantization = recipe.quantization if recipe.method == "qlora" else None
    sharded = runtime.shard and world.size > 1
    dtype = torch.float32 if recipe.method == "full" else DTYPES[runtime.precision]
    placement = (None, torch.device("cpu")) if sharded and not quantization else (dtype, world.device)
    network = load_network(blueprint, *placement, weights=start.weights, quantization=quantization, runtime=runtime)
    if sharded and dtype == torch.float32:
        _unround_buffers(network, blueprint)
    notices = _frozen_untrained_rows(network, recipe, blueprint, used_tokens)
    torch.manual_seed(recipe.training.seed)
    if recipe.method != "full":
        network = _adapt(network, recipe, blueprint, start)
    model = Model(network, blueprint, runtime, world)
    base = start.weights or Path(blueprint.spec.name)
    model.base_digest = weights_digest(base) if recipe.method != "full" and base.is_dir() else None
    model.neftune_alpha = recipe.training.neftune_alpha
    if runtime.activation_checkpointing and not model.recompute_activations():
        notices.append("This model does not support activation checkpointing.")
    if sharded:
        shard(model)
    return model, notices


def _load_narrow(blueprint: Blueprint, device: torch.device) -> Any | None:
    network = load_network(blueprint, None, device)
    if not narrow_weights.was_loaded_unrounded(network, blueprint):
        return None
    _unround_buffers(network, blueprint)
    return network


def build_frozen(
    blueprint: Blueprint,
    runtime: Runtime,
    device: torch.device,
    quantization: Quantization | None,
    *,
    generates: bool = True,
) -> Model:
    """A model to evaluate, talk to or learn from, with its adapter if it has one."""
    tries_narrow = not generates and narrow_weights.can_stay_narrow(blueprint, runtime, quantization)
    narrow = _load_narrow(blueprint, device) if tries_narrow else None
    network = narrow or load_network(
        blueprint, DTYPES[runtime.precision], device, quantization=quantization, runtime=runtime
    )
    if blueprint.spec.start_from:
        network = adapters.attach_stored(network, blueprint.spec.start_from)
    network.requires_grad_(False)
    if narrow:
        narrow_weights.widen_on_use(network)
    return Model(network, blueprint, runtime, World(device)).eval()
