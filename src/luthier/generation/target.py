"""A run, checkpoint, adapter or model to evaluate, talk to or export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from luthier.generation.prompting import Prompting
from luthier.hardware.devices import find_device
from luthier.model.building import build_frozen
from luthier.model.precision import resolve_runtime
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.recipe.schema import BaseModelSpec, Quantization, Runtime
from luthier.runs.moves import run_holding, starting_weights
from luthier.weights.adapter_files import stored_config
from luthier.weights.blueprint import Blueprint, read_blueprint
from luthier.weights.origin import changed_base, trained_quantization


class Target:
    """A model with the way that it is prompted. Weights load on first use, after bad input has been refused."""

    def __init__(self, spec: BaseModelSpec, runtime: Runtime | None = None, chat_template: str | None = None) -> None:
        self.name, self.runtime = spec.name, runtime or Runtime()
        self.run = run_holding(Path(spec.name))
        self.blueprint = read_blueprint(spec).with_chat_template(chat_template)
        self.folder = Path(self.blueprint.spec.start_from or self.blueprint.spec.name)
        self.prompting = Prompting.load(self.folder, self.blueprint.vocabulary)

    @property
    def is_adapter(self) -> bool:
        return self.blueprint.spec.start_from is not None

    @property
    def has_base(self) -> bool:
        return self.is_adapter or self.run is not None

    def _load(self, blueprint: Blueprint, quantization: Quantization | None) -> Model:
        device = find_device(self.runtime.device)
        runtime = resolve_runtime(self.runtime, blueprint, device, [])
        return build_frozen(blueprint, runtime, device, quantization)

    @cached_property
    def model(self) -> Model:
        return self._load(self.blueprint, trained_quantization(self.blueprint.spec.start_from))

    @cached_property
    def _holds_base(self) -> bool:
        """Whether switching the adapter off gives the base. It does not bring back biases that were trained."""
        return self.is_adapter and stored_config(self.folder).bias == "none"

    @cached_property
    def _separate_base(self) -> Model:
        if self.is_adapter:
            bare = replace(self.blueprint, spec=self.blueprint.spec.replace(start_from=None))
            return self._load(bare, trained_quantization(self.blueprint.spec.start_from))
        first = read_blueprint(self._first_model)
        return self._load(first, trained_quantization(first.spec.start_from))

    @cached_property
    def _first_model(self) -> BaseModelSpec:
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

    def speed_up(self, longest: int, *, with_base: bool) -> list[str]:
        if with_base and not self._holds_base:
            choose_fast_paths(self._separate_base, longest)
        return choose_fast_paths(self.model, longest)
