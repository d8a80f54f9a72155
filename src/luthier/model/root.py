"""The root module. The loss is computed inside its `forward`, so wrappers need no special cases."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from luthier.hardware.devices import DTYPES, fastest_products
from luthier.hardware.world import World
from luthier.kernels import attention
from luthier.kernels.batch import Batch
from luthier.kernels.cached_attention import CachedPass
from luthier.kernels.chunked_head import Head, Scorer, Terms, score, token_log_probs
from luthier.kernels.cpu.decoder import NativeDecoder
from luthier.kernels.cpu.linear import Arithmetic, LinearSource
from luthier.kernels.layers import fused_linear, fused_mlp, fused_norm
from luthier.kernels.table import FastPaths
from luthier.model.tower import Tower
from luthier.recipe.resolved import ResolvedRuntime
from luthier.sequences.packs import Pack
from luthier.weights.loading import decoder_blocks
from luthier.weights.model_spec import ModelSpec

if TYPE_CHECKING:
    from luthier.kernels.gpu.decoder import GpuDecoder

LOGITS_PER_CHUNK = {"cpu": 12_000_000, "mps": 32_000_000, "cuda": 128_000_000}


class Model(nn.Module):
    def __init__(self, network: Any, model_spec: ModelSpec, runtime: ResolvedRuntime, world: World) -> None:
        super().__init__()
        self.network, self.model_spec, self.runtime, self.world = network, model_spec, runtime, world
        self.device = device = world.device
        self.sharded = self.recomputes = False
        self.neftune_alpha = 0.0
        self.compute_dtype = DTYPES[runtime.floats]
        self.chunk_rows = max(64, LOGITS_PER_CHUNK[device.type] // model_spec.vocabulary.size)
        self.paths = FastPaths()
        self.objections: dict[str, str] = {}
        """Why each path that the probe turned off is off."""
        self.unseen_window: int | None = None
        """The length up to which tree attention is exact, where the layers do not hand their window over."""
        self.base_digest: str | None = None
        self._plain_attention = self.transformer.config.get_text_config()._attn_implementation
        table = model_spec.vocabulary.size * model_spec.width
        self.target_cost = table / max(table, sum(each.numel() for each in network.parameters()) - table)
        """What scoring a target costs, in tokens."""
        self._fused: list[nn.Module] = []
        self._compiled: dict[nn.Module, Any] = {}
        self._decoder: NativeDecoder | None = None
        self._native_head: LinearSource | None = None
        self._gpu_decoder: GpuDecoder | None = None
        self.pictures_attend_both_ways = bool(model_spec.vision and model_spec.vision.attends_both_ways)

    @cached_property
    def tower(self) -> Tower:
        assert self.model_spec.vision is not None
        return Tower(self.transformer, self.model_spec.vision, self.compute_dtype, is_native=self.paths.native)

    @property
    def transformer(self) -> Any:
        """The Transformers model, inside any PEFT wrapper."""
        return self.network.get_base_model() if hasattr(self.network, "peft_config") else self.network

    @property
    def head(self) -> Head:
        return self._head(int8_forward=False)

    def _head(self, *, int8_forward: bool) -> Head:
        if self.paths.head is None:
            return Head(nn.Identity())
        layer = self._native_head.read() if self._native_head and self._is_native else None
        if layer and layer.adapter and layer.adapter.dropout:
            layer = None  # Every chunk would draw the same mask.
        arithmetic = Arithmetic(self.runtime.matmul)
        if layer and layer.weight and not (layer.adapter or layer.trained()):
            usual = self._arithmetic(int8_forward=int8_forward)
            arithmetic = usual._replace(int8_backward=False, sparse_backward=usual.int8_backward)
        native = (layer, arithmetic) if layer else None
        return Head(self.transformer.get_output_embeddings(), *self.paths.head, native=native)

    @property
    def _is_native(self) -> bool:
        return self.paths.native and self.paths.tree

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.network.named_parameters() if parameter.requires_grad}

    @cached_property
    def _trained(self) -> list[nn.Parameter]:
        return list(self.trainable().values())

    def drop_gradients(self) -> None:
        """`zero_grad` walks through every module, which takes a GPU's step longer than a small model's layers."""
        if self.sharded:  # It may have been given other parameters since.
            self.zero_grad()
        else:
            for parameter in self._trained:
                parameter.grad = None

    def _compile_blocks(self, wanted: bool) -> None:
        """Compile each block, so that one compilation serves every layer and sharding's hooks stay outside."""
        for block in decoder_blocks(self.transformer):
            if block not in self._compiled:
                self._compiled[block] = block.forward, torch.compile(block.forward, dynamic=True)
            block.forward = self._compiled[block][wanted]

    @cached_property
    def _uses_onednn(self) -> bool:
        """For the layers that torch runs, also when the CPU kernels were planned for and then turned off."""
        if self.runtime.matmul == "luthier":
            return fastest_products(self.device, self.model_spec.width) == ("fp32", "onednn")
        return self.runtime.matmul == "onednn"

    def use(self, paths: FastPaths) -> None:
        ours = attention.registered(flash=paths.flash, efficient=paths.efficient)
        name = ours if paths.tree else self._plain_attention
        self.transformer.config.get_text_config()._attn_implementation_internal = name
        if paths.compiled != self.paths.compiled:
            self._compile_blocks(paths.compiled)
        if paths.native and not self.paths.native:
            self._decoder, self._native_head = NativeDecoder(self.transformer, self.compute_dtype), None
            with suppress(attention.Unsupported):  # One with trained rows, for example, is run by torch.
                self._native_head = LinearSource(self.transformer.get_output_embeddings())
        if paths.gpu_blocks and not self.paths.gpu_blocks:
            from luthier.kernels.gpu.decoder import GpuDecoder

            self._gpu_decoder = GpuDecoder(self.transformer, self.compute_dtype)
        if self._gpu_decoder and paths.graphs != self.paths.graphs:
            self._gpu_decoder.use_graphs(paths.graphs)
        if paths.fused != self.paths.fused:
            while self._fused:
                del self._fused.pop().forward
            for module in self.network.modules() if paths.fused else ():
                if "forward" in vars(module):
                    continue  # Another library has replaced it.
                products = self.compute_dtype, self._uses_onednn
                if faster := fused_linear(module, *products) or fused_mlp(module, *products) or fused_norm(module):
                    module.forward = faster
                    self._fused.append(module)
        self.paths = paths

    @contextmanager
    def using(self, paths: FastPaths) -> Iterator[None]:
        before = self.paths
        self.use(paths)
        try:
            yield
        finally:
            self.use(before)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.compute_dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.compute_dtype)

    def recompute_activations(self) -> bool:
        network = self.transformer
        if network.supports_gradient_checkpointing and not self.recomputes:
            enable = getattr(network, "activation_checkpointing_enable", network.gradient_checkpointing_enable)
            enable({"use_reentrant": False})
            self.recomputes = True
        return self.recomputes

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Changing the mode visits every module, so a loop of the engine's steps belongs inside this."""
        with ExitStack() as stack:
            if self.training:
                stack.callback(self.eval().train)
            stack.enter_context(torch.no_grad())
            yield

    def batch(self, pack: Pack) -> Batch:
        has_kernel = self._is_native or self.paths.gpu_loss
        return Batch(pack, self.device, self.chunk_rows, has_kernel, self.pictures_attend_both_ways)

    def _with_noise(self, embedded: Tensor, lengths: Tensor) -> Tensor:
        """NEFTune."""
        if not (self.training and self.neftune_alpha):
            return embedded
        size = self.neftune_alpha * (lengths.clamp_min(1) * embedded.shape[-1]).rsqrt().unsqueeze(-1)
        return embedded + (torch.empty_like(embedded).uniform_(-1, 1) * size.to(embedded.device)).to(embedded.dtype)

    def _embedded(self, batch: Batch | CachedPass) -> Tensor:
        """[tokens, width], for the decoders that do not run through Transformers."""
        embedded = self._with_noise(self.transformer.get_input_embeddings()(batch.tokens), batch.lengths)
        if batch.pictures:
            embedded = self.tower.with_features(embedded, *self.tower.placed(batch.pictures, embedded))
        return embedded[0]

    def _arithmetic(self, *, int8_forward: bool) -> Arithmetic:
        int8 = self.paths.int8 if torch.is_grad_enabled() else ""  # Evaluation and answers use the real weights.
        return Arithmetic(self.runtime.matmul, int8 == "both" and int8_forward, bool(int8))

    def _native_layers(self, batch: Batch | CachedPass, *, int8_forward: bool) -> Tensor:
        assert self._decoder is not None
        return self._decoder(self._embedded(batch), batch, self._arithmetic(int8_forward=int8_forward), self.recomputes)

    def _layers(self, batch: Batch | CachedPass) -> tuple[Tensor, Tensor | None]:
        arguments: dict[str, Any] = {"input_ids": batch.tokens, "use_cache": False}
        if batch.tree is None:
            arguments["attention_mask"] = (batch.lengths > 0).long()
        else:
            arguments |= {"position_ids": batch.positions, "luthier_tree": batch.tree}
        captured: list[Tensor] = []

        def capture(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
            captured.append(inputs[0])
            return (inputs[0][:, :0].detach(),)  # The model finishes its pass, on no positions.

        def add_noise(_: nn.Module, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
            return self._with_noise(embedded, batch.lengths)

        with ExitStack() as hooks:
            if self.paths.head is not None:
                hooks.enter_context(self.head.layer.register_forward_pre_hook(capture))
            if self.training and self.neftune_alpha:
                hooks.enter_context(self.transformer.get_input_embeddings().register_forward_hook(add_noise))
            if batch.has_pictures:
                arguments |= hooks.enter_context(self.tower.showing(batch))
            outputs = self.transformer(**arguments)
        captured.append(outputs.logits)
        balance = getattr(outputs, "aux_loss", None)
        factor = getattr(self.model_spec.text_config, "router_aux_loss_coef", 0.0)
        hidden = captured[0].to(self.device).flatten(0, 1)
        return hidden, balance.to(self.device) * factor if isinstance(balance, Tensor) else None

    def head_inputs(self, batch: Batch | CachedPass, *, int8_forward: bool = False) -> tuple[Tensor, Tensor | None]:
        """What `head` takes at each scored position, and the balancing loss of a mixture of experts.

        Only a loss on tokens allows `int8_forward`. Others subtract log-probabilities that the real weights gave, and
        would take the rounding for something learnt.
        """
        if self._is_native and batch.tree is not None:
            return self._native_layers(batch, int8_forward=int8_forward), None
        if self._gpu_decoder and self.paths.gpu_blocks and self.paths.tree and batch.tree is not None:
            return self._gpu_decoder(self._embedded(batch), batch, self.recomputes), None
        hidden, balance = self._layers(batch)
        return hidden.index_select(0, batch.slots), balance

    def log_probs_and_balance(self, batch: Batch, temperature: float = 1.0) -> tuple[Tensor, Tensor | float]:
        """Each target's log-probability, and the balancing loss if the model is a mixture of experts that has one."""
        with self.autocast():
            hidden, balance = self.head_inputs(batch)
            log_probs = token_log_probs(replace(self.head, temperature=temperature), hidden, batch)
        return log_probs, 0.0 if balance is None else balance

    def token_log_probs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        """Each target's log-probability, with its gradient."""
        return self.log_probs_and_balance(batch, temperature)[0]

    def plain_loss(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The summed loss of padded rows and the targets' logits, from the model and torch alone."""
        tokens, lengths = (torch.from_numpy(each).to(self.device) for each in (pack.tokens, pack.lengths))
        slots, targets, weights = (torch.from_numpy(each).to(self.device) for each in pack.targets[:3])
        with self.autocast():
            outputs = self.transformer(input_ids=tokens, attention_mask=(lengths > 0).long(), use_cache=False)
        logits = outputs.logits.to(self.device).flatten(0, 1)[slots].float()
        loss = nn.functional.cross_entropy(logits, targets, reduction="none") @ weights
        if isinstance(balance := getattr(outputs, "aux_loss", None), Tensor):
            factor = getattr(self.model_spec.text_config, "router_aux_loss_coef", 0.0)
            loss = loss + balance.to(self.device) * factor * weights.sum()
        return loss, logits

    def forward(self, batch: Batch, scorer: Scorer, scale: float | None = None) -> tuple[Tensor | None, Terms]:
        """Score a batch. `scale` multiplies the weighted sum of losses; without it, no gradient is prepared."""
        with self.autocast():
            hidden, balance = self.head_inputs(batch, int8_forward=True)
            loss, terms = score(self._head(int8_forward=True), hidden, batch, scorer, scale)
        if loss is not None and scale is not None and balance is not None:
            loss = loss + balance * batch.weights.sum() * scale
            terms["loss"] = terms["loss"] + balance.detach()
        return loss, terms
