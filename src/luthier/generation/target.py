"""A run, checkpoint, adapter or model to evaluate, talk to or export."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from luthier.data.rows import TrainedColumns
from luthier.generation.engine import Engine
from luthier.generation.prompting import Prompting
from luthier.hardware.devices import find_device
from luthier.model.building import Frozen, build_frozen
from luthier.model.precision import resolve_runtime
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.recipe.schema import BaseModelSpec, Quantization, Runtime
from luthier.recipe.stages import split_stages
from luthier.runs.moves import run_holding, starting_weights
from luthier.storage import digest
from luthier.weights.adapter_files import stored_config
from luthier.weights.blueprint import Blueprint, read_blueprint
from luthier.weights.origin import changed_base, trained_quantization

UNSTATED_CONTEXT = 32_768


class Target:
    """A model with the way that it is prompted. Weights load on first use, after bad input has been refused."""

    def __init__(self, spec: BaseModelSpec, runtime: Runtime | None = None, chat_template: str | None = None) -> None:
        self.name, self.runtime = spec.name, runtime or Runtime()
        self.run = run_holding(Path(spec.name))
        self.blueprint = read_blueprint(spec).with_chat_template(chat_template)
        self.folder = Path(self.blueprint.spec.start_from or self.blueprint.spec.name)
        self.prompting = Prompting.load(self.folder, self.blueprint.vocabulary)
        self.quantization: Quantization | None = None
        """In place of the one that it was trained with."""
        self._engines: dict[bool, Engine] = {}

    @property
    def is_adapter(self) -> bool:
        return self.blueprint.spec.start_from is not None

    @property
    def has_base(self) -> bool:
        return self.is_adapter or self.run is not None

    @property
    def context(self) -> int:
        """The most tokens that it reads."""
        blueprint = self.blueprint
        longest = blueprint.context or UNSTATED_CONTEXT
        for rope in blueprint.ropes:  # Scaling stretches the length that the model was first trained at.
            first = rope.get("original_max_position_embeddings") or blueprint.context or 0
            longest = max(longest, int(first * (rope.get("factor") or 1)))
        return longest

    @cached_property
    def trained_columns(self) -> TrainedColumns:
        """The first release did not store them, but its recipe has those that the user named."""
        if self.prompting.answers or self.run is None:
            return self.prompting.columns
        data = split_stages(self.run.recipe)[-1].data
        return TrainedColumns([name.strip() for name in data.prompt.split(",")] if data.prompt else (), data.answer)

    def way_to_load(self, blueprint: Blueprint | None = None) -> Frozen:
        """How to load the model, or one that it is compared with: on the base as that was quantized in training."""
        blueprint, device = blueprint or self.blueprint, find_device(self.runtime.device)
        runtime = resolve_runtime(self.runtime, blueprint, device, [])
        return Frozen(blueprint, runtime, device, self.quantization or trained_quantization(blueprint.spec.start_from))

    def conditions(self, system: str | None) -> dict[str, str]:
        """What decides its answers beside its weights, for telling whether unfinished work can go on."""
        prompting, way = self.prompting.with_system(system), self.way_to_load()
        return {
            "precision": f"{way.runtime.precision}{f', {way.quantization.bits} bits' if way.quantization else ''}",
            "template or tokenizer": digest([self.blueprint.vocabulary.fingerprint, repr(prompting.template)]),
            "system prompt": digest(prompting.system),
            "way of prompting": digest([repr(replace(prompting, system=None, template=None)), prompting.max_length]),
            "model config": digest(self.blueprint.spec.config),
        }

    def load(self) -> Model:
        return build_frozen(*self.way_to_load())

    @cached_property
    def model(self) -> Model:
        return self.load()

    @cached_property
    def _holds_base(self) -> bool:
        """Whether switching the adapter off gives the base. It does not bring back biases that were trained."""
        return self.is_adapter and stored_config(self.folder).bias == "none"

    @cached_property
    def _separate_base(self) -> Model:
        if self.is_adapter:
            bare = replace(self.blueprint, spec=self.blueprint.spec.replace(start_from=None))
            return build_frozen(*self.way_to_load()._replace(blueprint=bare))
        return build_frozen(*self.way_to_load(read_blueprint(self.first_model)))

    @cached_property
    def first_model(self) -> BaseModelSpec:
        assert self.run is not None
        spec = self.run.recipe.model
        if (found := starting_weights(self.run, spec)) is None:
            other = "Without it, the tuned model can still be scored alone, with --no-base."
            raise changed_base(self.name, spec.start_from or spec.name, other)
        # A run from elsewhere must not switch remote code on by itself.
        return found.replace(trust_remote_code=self.blueprint.spec.trust_remote_code)

    @contextmanager
    def base(self) -> Iterator[Model]:
        """The model without its adapter, or the one that a fully tuned model's run began with."""
        if self._holds_base:
            with self.model.network.disable_adapter():
                yield self.model
            self.model.requires_grad_(False)
        else:
            yield self._separate_base

    @contextmanager
    def engine(self, *, base: bool = False) -> Iterator[Engine]:
        """An engine for the model or its base. It is kept, so that a conversation's earlier turns are read once."""
        model = self._separate_base if base and not self._holds_base else self.model
        if base not in self._engines and not model.paths.fused:
            choose_fast_paths(model, None)
        with self.base() if base else nullcontext():
            if base not in self._engines:
                self._engines[base] = Engine(model)
            yield self._engines[base]

    def speed_up(self, longest: int, *, with_base: bool) -> list[str]:
        if with_base and not self._holds_base:
            choose_fast_paths(self._separate_base, longest)
        return choose_fast_paths(self.model, longest)
