"""Building the root module: loading weights, and making the right ones trainable."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from luthier.hardware.devices import DTYPES
from luthier.hardware.world import World
from luthier.model import adapters
from luthier.model.root import Model
from luthier.model.sharding import shard
from luthier.recipe.resolved import ResolvedRecipe, ResolvedRuntime
from luthier.recipe.schema import Quantization
from luthier.storage import digest, weights_digest
from luthier.weights import narrow_weights, stacking
from luthier.weights.adapter_files import (
    attach,
    attach_stored,
    copy_sharing_weights,
    load_adapter_weights,
    read_adapter_weights,
    stored_config,
)
from luthier.weights.loading import Start, build_skeleton, load_network, unround_buffers
from luthier.weights.model_spec import ModelSpec
from luthier.weights.new_tokens import untrained_rows
from luthier.weights.quantization import start_from_rounding_error
from luthier.weights.towers import freeze_towers


def training_skeleton(recipe: ResolvedRecipe, model_spec: ModelSpec) -> Any:
    if recipe.method == "full":
        return freeze_towers(build_skeleton(model_spec))
    return build_skeleton(model_spec, lambda network: adapters.lora_config(network, recipe.lora, model_spec))


def _outlines(
    recipe: ResolvedRecipe, model_spec: ModelSpec, adapter: Path
) -> tuple[stacking.Outline, stacking.Outline]:
    earlier = build_skeleton(model_spec, lambda _: stored_config(adapter))
    return stacking.Outline.of(earlier), stacking.Outline.of(training_skeleton(recipe, model_spec))


def way_to_continue(recipe: ResolvedRecipe, model_spec: ModelSpec, adapter: Path) -> str:
    return "merge" if recipe.method == "full" else stacking.way_to_continue(*_outlines(recipe, model_spec, adapter))


def _adapt(network: Any, recipe: ResolvedRecipe, model_spec: ModelSpec, start: Start) -> Any:
    config = adapters.lora_config(network, recipe.lora, model_spec)
    config.revision = None if start.weights else config.revision
    if start.adapter is None:
        adapted = attach(network, config)
        if recipe.lora.loftq:
            start_from_rounding_error(
                adapted, load_network(model_spec, None, torch.device("cpu"), weights=start.weights)
            )
        return adapted
    earlier, new = _outlines(recipe, model_spec, start.adapter)
    if earlier != new:
        return stacking.stack(network, config, start.adapter, earlier.layout, new.layout)
    adapted = attach(network, config)
    load_adapter_weights(adapted, read_adapter_weights(start.adapter), start.adapter)
    return adapted


def _frozen_untrained_rows(
    network: Any, recipe: ResolvedRecipe, model_spec: ModelSpec, used: Sequence[int]
) -> list[str]:
    if recipe.method == "full" or any(
        word in name for name in recipe.lora.modules_to_save for word in ("embed", "wte")
    ):
        return []
    trained = set(adapters.trained_rows(recipe.lora, model_spec))
    rows = [row for row in untrained_rows(network, model_spec.vocabulary, used) if row not in trained]
    names = ", ".join(model_spec.vocabulary.decode([row]) for row in rows[:5])
    fix = (
        f"--set 'lora.train_tokens={rows}'"
        if len(rows) <= 20
        else f"--set model.vocab_size={model_spec.vocabulary.size}"
    )
    notice = f"The data uses {len(rows):,} tokens whose embeddings look untrained and are frozen ({names})."
    return [f"{notice} Train them with {fix}"] if rows else []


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
    dtype = torch.float32 if recipe.method == "full" else DTYPES[runtime.precision]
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
        return digest([weights, self.runtime.precision, repr(quantization), is_unshared and id(model_spec)])


def build_on_shared_base(way: Frozen, bases: dict[str, Any]) -> Model:
    """A frozen model whose base's weights are loaded into `bases`, unless they are there."""
    model_spec, runtime, device, quantization = way
    if way.base_key not in bases:
        dtype = DTYPES[runtime.precision]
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
    network = narrow or load_network(
        model_spec, DTYPES[runtime.precision], device, quantization=quantization, runtime=runtime
    )
    if model_spec.source.start_from:
        network = attach_stored(network, model_spec.source.start_from)
    network.requires_grad_(False)
    if narrow:
        narrow_weights.widen_on_use(network)
    return Model(network, model_spec, runtime, World(device)).eval()
