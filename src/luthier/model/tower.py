"""A frozen vision tower: its features for each picture, computed once, and their way into the language model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from transformers import AttentionInterface

from luthier.data import pictures
from luthier.data.chat.vision import Vision
from luthier.kernels.batch import Batch, to_device
from luthier.kernels.cached_attention import CachedPass
from luthier.kernels.cpu.attention import attend_within_tiles
from luthier.sequences.pictures import PictureSpan
from luthier.storage import atomic_file, bytes_key, cache_root, digest
from luthier.weights.towers import tower_names

KEPT_IN_MEMORY, WEIGHTS_SAMPLED = 16, 4096
NATIVE_ATTENTION = "luthier_tiles"
AttentionInterface.register(NATIVE_ATTENTION, attend_within_tiles)


class Features(NamedTuple):
    tokens: Tensor
    """[layers, tokens, width]: the embeddings, and then what Qwen 3 adds after each of its first layers."""
    pooled: Tensor
    """The mean of the tower's own outputs."""


def _rows(outputs: Any) -> Tensor:
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in outputs])


class Tower:
    def __init__(self, transformer: Any, vision: Vision, dtype: torch.dtype, *, is_native: bool) -> None:
        """With `is_native`, its attention runs on the CPU kernels, in under half of torch's time."""
        self._is_native = is_native
        self._transformer, self.vision, self._dtype = transformer, vision, dtype
        self._modules = [transformer.get_submodule(name) for name in tower_names(transformer)]
        self.features = lru_cache(KEPT_IN_MEMORY)(self._read_or_computed)
        self.writes_cache = False
        """Training and evaluation do. What is only answered leaves nothing on the disk."""

    @cached_property
    def _folder(self) -> Path:
        """It follows from the tower's own weights, so that every model that was tuned from one base shares it."""
        named = [each for module in self._modules for each in module.named_parameters()]
        is_adapted = any(".lora_B." in name and each.any() for name, each in named)
        weights = [each.detach().flatten() for name, each in named if is_adapted or ".lora_" not in name]
        samples = [each[:: max(1, len(each) // WEIGHTS_SAMPLED)].to(self._dtype).float().cpu() for each in weights]
        identity = [bytes_key(torch.cat(samples).numpy()), self.vision.fingerprint, str(self._dtype)]
        return cache_root() / "features" / digest(identity)

    @contextmanager
    def _fastest_attention(self) -> Iterator[None]:
        config = self._transformer.config.vision_config
        own = config._attn_implementation
        config._attn_implementation_internal = NATIVE_ATTENTION if self._is_native else own
        try:
            yield
        finally:
            config._attn_implementation_internal = own

    def _computed(self, key: str) -> Features:
        inputs = self.vision.inputs(pictures.require(key).open())
        device = next(self._modules[0].parameters()).device
        arguments = {name: inputs[name].to(device) for name in ("pixel_values", "image_grid_thw") if name in inputs}
        arguments["pixel_values"] = arguments["pixel_values"].to(self._dtype)
        for module in self._modules:
            module.eval()
        autocast = torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32)
        with torch.no_grad(), autocast, self._fastest_attention():
            outputs = self._transformer.model.get_image_features(**arguments, return_dict=True)
        layers = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
        tokens = torch.stack([_rows(each).to(self._dtype) for each in layers])
        return Features(tokens.cpu(), _rows([outputs.last_hidden_state]).float().mean(0).cpu())

    def _read_or_computed(self, key: str) -> Features:
        path = self._folder / f"{key}.safetensors"
        with suppress(OSError, SafetensorError, TypeError):
            return Features(**load(path.read_bytes()))
        found = self._computed(key)
        if self.writes_cache:
            with suppress(OSError):  # On a full disk they are computed again, which only takes longer.
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_file(path) as staging:
                    staging.write_bytes(save(found._asdict()))
        return found

    def _of_span(self, span: PictureSpan) -> Tensor:
        length = span.end - span.start
        return self.features(span.key).tokens[:, span.part * length : (span.part + 1) * length]

    def placed(self, spans: Sequence[PictureSpan], like: Tensor) -> tuple[Tensor, Tensor]:
        """The places of the pictures' tokens among all, and their features."""
        places = np.concatenate([np.arange(span.start, span.end) for span in spans])
        return to_device(places, like.device), torch.cat(list(map(self._of_span, spans)), 1).to(like)

    @staticmethod
    def with_features(embedded: Tensor, places: Tensor, features: Tensor) -> Tensor:
        return embedded.flatten(0, 1).index_copy(0, places, features[0]).view_as(embedded)

    @contextmanager
    def showing(self, batch: Batch | CachedPass) -> Iterator[dict[str, Any]]:
        """While it lasts, the model sees the batch's pictures. Yields further arguments for its `forward`."""
        decoder, changes = self._transformer.get_decoder(), dict[str, Any]()
        like = torch.empty(0, dtype=self._dtype, device=batch.tokens.device)
        is_picture = torch.zeros_like(batch.tokens, dtype=torch.bool)
        if self.vision.has_grid_positions:
            changes["position_ids"] = to_device(batch.grid_positions(), like.device)
        if batch.pictures:
            places, features = self.placed(batch.pictures, like)
            is_picture.view(-1)[places] = True
            if len(features) > 1:
                changes |= {"visual_pos_masks": is_picture, "deepstack_visual_embeds": list(features[1:])}

        def show(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
            if batch.pictures:
                embedded = options["inputs_embeds"]
                changes["inputs_embeds"] = self.with_features(
                    embedded, places.to(embedded.device), features.to(embedded)
                )
            return arguments, options | changes

        with decoder.register_forward_pre_hook(show, with_kwargs=True):
            needs_mask = self.vision.attends_both_ways and batch.tree is None
            yield {"token_type_ids": is_picture.long()} if needs_mask else {}
