"""Resolving a recipe's runtime: which precision, and whose matrix products, are fastest for a model on a device."""

import math
import time
from collections import defaultdict
from timeit import timeit
from typing import NamedTuple

import torch

from luthier.hardware.devices import (
    CLEAR_WIN,
    DTYPES,
    NARROWEST_TIMED,
    WIDEST_TIMED,
    best_rate,
    fastest_products,
    find_device,
    machine_key,
    product_flops,
    product_rate,
    torchs_products,
)
from luthier.kernels.cpu.encoder import is_bert_shaped
from luthier.kernels.cpu.library import fingerprint, kernels, may_have_matrix_unit, use_torch_threads, why_missing
from luthier.kernels.cpu.linear import own_products
from luthier.kernels.llama import is_llama_shaped
from luthier.recipe.resolved import ResolvedRuntime, narrowed
from luthier.recipe.schema import Runtime
from luthier.storage import code_digest, remembered
from luthier.weights.model_spec import ModelSpec

FROZEN_PACK_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 8192}
"""For a model that is not trained. Training fits its packs to the memory."""
OVERFLOWS_FP16 = "gemma3"


def has_llama_blocks(model_spec: ModelSpec) -> bool:
    return is_llama_shaped(model_spec.text_config if model_spec.vision else model_spec.config)


def suits_native(runtime: Runtime, model_spec: ModelSpec, device: torch.device) -> bool:
    """Whether the CPU kernels are to be tried. The probe has the last word."""
    is_wanted = device.type == "cpu" and runtime.fast_path and not runtime.compile and runtime.precision != "fp16"
    if model_spec.is_encoder:
        return is_wanted and is_bert_shaped(model_spec.config)
    return is_wanted and has_llama_blocks(model_spec)


class Products(NamedTuple):
    floats: str
    matmul: str
    is_int8_faster: bool = False


TIMED_ROUNDS, MOST_TIMED_SECONDS = 12, 1.0


def _time_products(width: int) -> dict[str, float]:
    """The FLOP/s of each kind of product. They take turns, since a shared machine's speed can halve in a second."""
    use_torch_threads()
    cpu, has_bf16 = torch.device("cpu"), kernels().HAS_BF16
    types = {"fp32": torch.float32, "bf16": torch.bfloat16} if has_bf16 else {"fp32": torch.float32}
    kinds = {f"{name} luthier": own_products(width, dtype) for name, dtype in types.items()}
    kinds["int8"] = own_products(width, torch.bfloat16 if has_bf16 else torch.float32, int8=True)
    if may_have_matrix_unit():
        kinds |= {f"{name} default": torchs_products(cpu, width, dtype) for name, dtype in types.items()}
    seconds, deadline = dict.fromkeys(kinds, math.inf), time.perf_counter() + MOST_TIMED_SECONDS
    for attempt in range(TIMED_ROUNDS):
        seconds = {name: min(seconds[name], timeit(work, number=1)) for name, work in kinds.items()}
        if attempt > 1 and time.perf_counter() > deadline:
            break
    return {name: product_flops(width) / each for name, each in seconds.items()}


def _kernel_rates(width: int) -> dict[str, float]:
    width = min(width, WIDEST_TIMED)
    key = [machine_key(torch.device("cpu")), code_digest("model"), fingerprint(), width]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Several would wait for whichever core is busiest with other work.
    try:
        return dict(remembered("timings", key, lambda: _time_products(width)))
    finally:
        torch.set_num_threads(threads)


def _fastest_with_kernels(floats: str, width: int) -> Products:
    """The kernels' own products are used unless torch's win clearly, as they do on a matrix unit."""
    if width < NARROWEST_TIMED:
        return Products("fp32" if floats == "auto" else floats, "luthier")
    rates = defaultdict(float, _kernel_rates(width))
    best = {name: max(rates[f"{name} luthier"], rates[f"{name} default"]) for name in ("fp32", "bf16")}
    if floats == "auto":
        floats = "bf16" if best["bf16"] > CLEAR_WIN * best["fp32"] else "fp32"
    matmul = "default" if best[floats] > CLEAR_WIN * rates[f"{floats} luthier"] else "luthier"
    return Products(floats, matmul, rates["int8"] > CLEAR_WIN * best[floats])


def _fastest(floats: str, width: int, device: torch.device, *, is_native: bool) -> Products:
    if is_native:
        return _fastest_with_kernels(floats, width)
    fastest, library = fastest_products(device, width) if floats in ("auto", "fp32") else (floats, "default")
    floats = fastest if floats == "auto" else floats
    return Products(floats, library if floats == "fp32" else "default")


def resolve_runtime(
    runtime: Runtime, model_spec: ModelSpec, device: torch.device, notices: list[str], *, may_take_int8: bool = False
) -> ResolvedRuntime:
    is_native, family = suits_native(runtime, model_spec, device), model_spec.config.model_type
    may_overflow = runtime.precision == "auto" and device.type == "cuda" and family.startswith(OVERFLOWS_FP16)
    if may_overflow and fastest_products(device, model_spec.width)[0] == "fp16":
        notices.append(
            "This GPU has no bf16, and this model's numbers overflow fp16. It runs in fp32, which is slower."
        )
        runtime = runtime.replace(precision="fp32")
    return resolve_for_width(
        runtime, model_spec.width, device, notices, is_native=is_native, may_take_int8=may_take_int8
    )


def resolve_for_width(
    runtime: Runtime, width: int, device: torch.device, notices: list[str], *, is_native: bool, may_take_int8: bool
) -> ResolvedRuntime:
    is_native = is_native and not why_missing()
    asked = runtime.floats
    is_timed = device.type == "cpu" and width >= NARROWEST_TIMED
    if asked in ("bf16", "fp16") and is_timed and _fastest("auto", width, device, is_native=is_native).floats != asked:
        notices.append(f"{asked} is not the fastest precision on this processor; --precision auto may be much faster.")
    floats, matmul, is_int8_faster = _fastest(asked, width, device, is_native=is_native)
    is_int8 = runtime.precision == "int8" or (runtime.precision == "auto" and may_take_int8 and is_int8_faster)
    return narrowed(
        runtime,
        ResolvedRuntime,
        precision="int8" if is_int8 else floats,
        beside_int8=floats if is_int8 else "auto",
        matmul="default" if device.type != "cpu" else matmul if runtime.matmul == "auto" else runtime.matmul,
        pack_tokens=runtime.pack_tokens or FROZEN_PACK_TOKENS[device.type],
        activation_checkpointing=bool(runtime.activation_checkpointing),
    )


def matmul_rate(runtime: ResolvedRuntime, width: int, tokens: int = 512) -> float:
    """FLOP/s of a frozen layer's products in training."""
    width, dtype, is_int8 = min(width, 2048), DTYPES[runtime.floats], runtime.precision == "int8"
    if (
        (runtime.matmul == "luthier" or is_int8)
        and not why_missing()
        and (dtype == torch.float32 or kernels().HAS_BF16)
    ):
        use_torch_threads()
        return best_rate(own_products(width, dtype, int8=is_int8, tokens=tokens), product_flops(width, tokens))
    return product_rate(find_device(runtime.device), width, dtype, runtime.matmul == "onednn", tokens)
