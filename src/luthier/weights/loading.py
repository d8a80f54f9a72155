"""Loading a Transformers network, with its weights or as a skeleton."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import nn
from transformers import AutoConfig, modeling_utils

from luthier.errors import InputError, first_line, hub_refusal
from luthier.hardware.heap import release_freed_memory
from luthier.recipe.schema import Quantization, Runtime
from luthier.weights import narrow_weights
from luthier.weights.adapter_files import attach
from luthier.weights.model_spec import ModelSpec
from luthier.weights.new_tokens import grow_tables
from luthier.weights.origin import has_cached_weights
from luthier.weights.quantization import make_trainable_through, quantization_config, require_offline
from luthier.weights.towers import auto_class, is_multimodal, tower_names

_converts = ContextVar("converts", default=False)


def _open(*arguments: Any, **options: Any) -> Any:
    if _converts.get() and options.get("backend") == "mmap":
        options["backend"] = "pread"
    return safe_open(*arguments, **options)


modeling_utils.safe_open = _open


@contextmanager
def unmapped(wanted: bool) -> Iterator[None]:
    """Read weights that are converted as they load without mapping their files.

    Transformers would keep every file mapped beside the converted model, and has no setting for this.
    """
    before = _converts.set(wanted)
    try:
        yield
    finally:
        _converts.reset(before)


class Start(NamedTuple):
    """The weights that a stage begins with."""

    weights: Path | None = None
    """A full model in place of the model spec's base."""
    adapter: Path | None = None


def _attention(model_spec: ModelSpec) -> str | None:
    # SDPA would silently leave out a soft cap on attention scores.
    capped = getattr(model_spec.text_config, "attn_logit_softcapping", None)
    return model_spec.source.attention or ("eager" if capped else None)


def _placement(device: torch.device, runtime: Runtime | None) -> dict[str, Any]:
    if runtime is None or runtime.device_map is None:
        return {"device_map": {"": device}}
    limits = {int(key) if str(key).isdigit() else key: value for key, value in (runtime.max_memory or {}).items()}
    return {"device_map": runtime.device_map, "max_memory": limits or None}


def _config_to_load(model_spec: ModelSpec, weights: Path | None) -> Any:
    if weights:
        return AutoConfig.from_pretrained(str(weights), trust_remote_code=model_spec.source.trust_remote_code)
    config = deepcopy(model_spec.config)
    if model_spec.is_widened:
        config.quantization_config = model_spec.stored_quantization | {"dequantize": True}
    elif plain := model_spec.stored_quantization.get("llm_int8_skip_modules"):
        alone = [name.replace("model.language_model.", "model.") for name in plain]  # If the text side loads alone.
        skipped = sorted({*plain, *alone})
        config.quantization_config = model_spec.stored_quantization | {"llm_int8_skip_modules": skipped}
    return config


def load_network(
    model_spec: ModelSpec,
    dtype: torch.dtype | None,
    device: torch.device,
    *,
    weights: Path | None = None,
    quantization: Quantization | None = None,
    runtime: Runtime | None = None,
) -> Any:
    """Load the Transformers model. On the CPU and without a `dtype`, weights stay a map of their files."""
    spec, name = model_spec.source, str(weights or model_spec.source.name)
    options = _placement(device, runtime)
    if quantization and (weights or not model_spec.is_quantized):
        # Rounded towers would be exported so. `None` leaves the choice to Transformers, which keeps the head.
        towers = tower_names(build_skeleton(model_spec)) if is_multimodal(model_spec.config) else []
        kept = [*towers, "lm_head"] if towers else None
        options["quantization_config"] = quantization_config(quantization, dtype or torch.float32, kept)
    elif model_spec.stored_quantization.get("quant_method") == "bitsandbytes":
        require_offline("bitsandbytes", "A quantized checkpoint", "quantization")
    try:
        config = _config_to_load(model_spec, weights)
        with unmapped(device.type == "cpu" and (bool(quantization) or dtype not in (None, config.dtype))):
            network, report = auto_class(config).from_pretrained(
                name,
                config=config,
                revision=None if weights else model_spec.revision,
                local_files_only=model_spec.is_offline and has_cached_weights(name, model_spec.revision),
                dtype=dtype or "auto",
                attn_implementation=_attention(model_spec),
                trust_remote_code=spec.trust_remote_code,
                output_loading_info=True,
                use_kernels=False,  # They are code from the Hub, and `train()` would put them over the fused layers.
                **options,
            )
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # The Hub client and each file format raise their own.
        refusal = None if Path(name).is_dir() else hub_refusal(error, name, "model")
        cause = f"its weights cannot be loaded ({first_line(error)})."
        raise refusal or InputError(name, cause, "Check the files.") from None
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):  # It is never used.
        raise InputError(name, f"has no weights for {missing[0]} and {len(missing) - 1} others.", "Check the files.")
    if any(parameter.is_meta for parameter in network.parameters()):
        fix = "Raise max_memory, or use --method qlora."
        raise InputError("runtime.device_map", "part of the model does not fit.", fix, key="runtime.device_map")
    release_freed_memory()
    make_trainable_through(network, dtype or torch.float32)
    if not (weights or model_spec.is_encoder):
        grow_tables(network, model_spec.vocabulary.size, model_spec.new_rows)
    return network


def unround_buffers(network: Any, model_spec: ModelSpec) -> None:
    """Compute again the constants that loading in 16 bits has rounded, such as Gemma's embedding scale."""
    rounded = [name for name, each in network.named_non_persistent_buffers() if each.dtype in narrow_weights.STORED_AS]
    if rounded:
        with init_empty_weights(include_buffers=False):
            exact = auto_class(network.config).from_config(
                deepcopy(network.config), dtype=torch.float32, trust_remote_code=model_spec.source.trust_remote_code
            )
        for name in rounded:
            buffer = network.get_buffer(name)
            buffer.data = exact.get_buffer(name).to(buffer.device)


def build_skeleton(model_spec: ModelSpec, configure: Callable[[Any], Any] | None = None) -> Any:
    """The network with shapes but no weights, to count parameters and to find wrong settings early."""
    config = deepcopy(model_spec.config)
    text = config.get_text_config()
    if getattr(text, "hidden_size_per_layer_input", 0) and model_spec.vocabulary.size > text.vocab_size:
        text.vocab_size_per_layer_input = model_spec.vocabulary.size
    if not model_spec.is_encoder:
        text.vocab_size = model_spec.vocabulary.size
    options = {"attn_implementation": _attention(model_spec), "trust_remote_code": model_spec.source.trust_remote_code}
    with torch.device("meta"):
        try:
            network = auto_class(config).from_config(config, **options)
        except Exception as error:  # Each architecture validates in its own way.
            cause = f"cannot be built with these model settings ({first_line(error)})."
            raise InputError(model_spec.source.name, cause) from None
        if configure is None:
            return network
        lora = configure(network)
        wanted, lora.init_lora_weights = lora.init_lora_weights, True  # Other starts need real weights.
        adapted = attach(network, lora)
        lora.init_lora_weights = wanted
        return adapted


def decoder_blocks(network: Any) -> list[nn.Module]:
    text = network.get_decoder() if is_multimodal(network.config) else network
    lists = [module for module in text.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=lambda blocks: sum(each.numel() for each in blocks.parameters()), default=[]))
