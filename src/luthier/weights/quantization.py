"""4- and 8-bit bases, through bitsandbytes."""

import logging
import sys
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from luthier.errors import require
from luthier.kernels.layers import dense_weight
from luthier.recipe.schema import Quantization

LARGEST_EXACT_SVD = 2048


def require_offline(module: str, purpose: str, extra: str) -> None:
    """Import bitsandbytes, or a module that imports it.

    On a CPU with AVX512-BF16 that import fetches a kernel from the Hub and runs it, if it finds the `kernels` package.
    """
    if "bitsandbytes" in sys.modules:
        require(module, purpose, extra)
        return
    hidden, logger = sys.modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.disabled = True  # It would advise installing that package.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        require(module, purpose, extra)
    finally:
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden


def quantization_config(settings: Quantization, dtype: torch.dtype, kept_modules: list[str] | None = None) -> Any:
    require_offline("bitsandbytes", "Quantization", "quantization")
    if settings.bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=kept_modules)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=settings.type,
        bnb_4bit_use_double_quant=settings.double,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=kept_modules,
    )


def make_trainable_through(network: Any, dtype: torch.dtype) -> None:
    for module in network.modules():
        if type(module).__name__ == "Linear4bit":
            # Otherwise one evaluation on a recent CPU repacks the weights, and later gradients are silently wrong.
            module.support_avx512bf16_for_cpu = False
            module.compute_dtype, module.compute_type_is_set = dtype, True


@torch.no_grad()
def start_from_rounding_error(network: Any, original: Any) -> None:
    """LoftQ: set each adapter to the best low-rank fit of what quantization lost.

    PEFT's own function leaves out LoRA's scaling, which at the default alpha doubles the correction and does harm.
    """
    for name, layer in network.get_base_model().named_modules():
        if hasattr(layer, "lora_A") and type(layer.base_layer).__name__ == "Linear4bit":
            rounded, source = dense_weight(layer.base_layer).float(), original.get_submodule(name)
            exact = source.weight if isinstance(source, torch.nn.Linear) else source.weight.T
            error, rank = exact.to(rounded) - rounded, min(layer.r["default"], *rounded.shape)
            if min(error.shape) <= LARGEST_EXACT_SVD:
                left, values, right = torch.linalg.svd(error, full_matrices=False)
            else:
                left, values, right = torch.svd_lowrank(error, 2 * rank, niter=8)
                right = right.T
            roots = (values[:rank] / layer.scaling["default"]).sqrt()
            layer.lora_A["default"].weight[:rank] = roots[:, None] * right[:rank]
            layer.lora_B["default"].weight[:, :rank] = left[:, :rank] * roots
