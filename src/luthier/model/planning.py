"""What follows from a model and a recipe before weights load: length limits, precision, arithmetic and notices."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from timeit import timeit
from typing import Any, NamedTuple

import torch

from luthier.errors import InputError
from luthier.hardware.devices import (
    CLEAR_WIN,
    NARROWEST_TIMED,
    WIDEST_TIMED,
    fastest_products,
    machine_key,
    product_flops,
    torchs_products,
)
from luthier.kernels.cpu.decoder import is_llama_shaped
from luthier.kernels.cpu.library import fingerprint, kernels, may_have_matrix_unit, use_torch_threads, why_missing
from luthier.kernels.cpu.linear import own_products
from luthier.recipe.resolved import ResolvedData, ResolvedRuntime, narrowed, resolve_data
from luthier.recipe.schema import Data, Recipe, Runtime
from luthier.sequences.packs import tree_packs
from luthier.sequences.rows import Example
from luthier.storage import code_digest, remembered
from luthier.weights.model_spec import ModelSpec
from luthier.weights.towers import layer_weights


def with_lengths(data: Data, model_spec: ModelSpec, notices: list[str]) -> ResolvedData:
    context = model_spec.context
    if context and data.max_length and data.max_length > context:
        if not model_spec.ropes:
            cause = f"the model has only {context:,} positions."
            raise InputError(f"--max-length {data.max_length}", cause, "Lower it.", key="data.max_length")
        if not any(rope.get("factor") for rope in model_spec.ropes):
            notices.append(f"--max-length is beyond the {context:,} positions that the model was trained for.")
    return resolve_data(data, context)


FROZEN_PACK_TOKENS = {"cpu": 1024, "mps": 2048, "cuda": 8192}
"""For a model that is not trained. Training fits its packs to the memory."""


def suits_native(runtime: Runtime, model_spec: ModelSpec, device: torch.device) -> bool:
    """Whether the CPU kernels are to be tried. The probe has the last word."""
    is_wanted = device.type == "cpu" and runtime.fast_path and not runtime.compile and runtime.precision != "fp16"
    return is_wanted and is_llama_shaped(model_spec.config)


class Products(NamedTuple):
    floats: str
    matmul: str
    is_int8_faster: bool = False


TIMED_ROUNDS, MOST_TIMED_SECONDS = 12, 1.0


def _time_products(width: int) -> dict[str, float]:
    """One core's FLOP/s for each kind of product. They take turns, since a shared machine's speed can halve within a second."""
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


def kernel_rates(width: int) -> dict[str, float]:
    width = min(width, WIDEST_TIMED)
    key, threads = (
        [machine_key(torch.device("cpu")), code_digest("model"), fingerprint(), width],
        torch.get_num_threads(),
    )
    torch.set_num_threads(1)  # Several would wait for whichever core is busiest with other work.
    try:
        return dict(remembered("timings", key, lambda: _time_products(width)))
    finally:
        torch.set_num_threads(threads)


def _fastest_with_kernels(floats: str, width: int) -> Products:
    """The kernels' own products are used unless torch's win clearly, as they do on a matrix unit."""
    if width < NARROWEST_TIMED:
        return Products("fp32" if floats == "auto" else floats, "luthier")
    rates = defaultdict(float, kernel_rates(width))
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
    is_native = suits_native(runtime, model_spec, device)
    return resolve_for_width(
        runtime, model_spec.width, device, notices, is_native=is_native, may_take_int8=may_take_int8
    )


def resolve_for_width(
    runtime: Runtime, width: int, device: torch.device, notices: list[str], *, is_native: bool, may_take_int8: bool
) -> ResolvedRuntime:
    is_native = is_native and not why_missing()
    asked = runtime.beside_int8 if runtime.precision == "int8" else runtime.precision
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


KERNELS_BY_SETTING = {
    "linear_num_value_heads": {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d"},
    "mamba_d_state": {"mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"},
}
"""The modules and packages that Transformers wants for the recurrent layers of a config with that setting."""


def _expert_notices(recipe: Recipe, skeleton: Any) -> list[str]:
    stacks = {name: each for name, each in skeleton.named_parameters() if "experts" in name and each.ndim == 3}
    if recipe.method == "full" or not stacks:
        return []
    share = sum(each.numel() for each in stacks.values()) / sum(each.numel() for each in skeleton.parameters())
    notices = []
    if not any(".base_layer." in name for name in stacks):
        names = ", ".join(sorted({".".join(name.split(".")[-2:]) for name in stacks}))
        notices.append(
            f"The experts, which are {share:.0%} of the weights, get no adapter. To adapt them too, in much more time "
            f"and memory: --set 'lora.options.target_parameters=[{names}]'"
        )
    if recipe.method == "qlora":
        notices.append(f"bitsandbytes cannot quantize the experts, which are {share:.0%} of the weights.")
    return notices


def _kernel_notices(model_spec: ModelSpec, device: torch.device) -> list[str]:
    """Transformers warns of this too, but among much else that is silenced."""
    wanted = next((each for key, each in KERNELS_BY_SETTING.items() if model_spec.largest(key)), {})
    if not model_spec.has_recurrent_layers or not wanted:
        return []
    slow = "This model's recurrent layers run in plain PyTorch, which is right but slow"
    if device.type != "cuda":
        return [f"{slow}. Their fast kernels need a CUDA GPU."]
    missing = [package for module, package in wanted.items() if find_spec(module) is None]
    return [f"{slow}. For their kernels: pip install {' '.join(missing)}"] if missing else []


def architecture_notices(recipe: Recipe, model_spec: ModelSpec, skeleton: Any, device: torch.device) -> list[str]:
    return [*_expert_notices(recipe, skeleton), *_kernel_notices(model_spec, device)]


FORWARD, WITH_INPUT_GRADIENT, WITH_BOTH_GRADIENTS = 2, 4, 6
"""Operations per weight and token."""


def useful_flops(
    skeleton: Any, model_spec: ModelSpec, steps: Sequence[Sequence[Example]], *, trains: bool = True
) -> float:
    """A step's mean FLOPs. A shared token counts once, the head where it is scored, and attention on ancestors."""

    def cost(weight: Any) -> int:
        passes = FORWARD if not trains else WITH_BOTH_GRADIENTS if weight.requires_grad else WITH_INPUT_GRADIENT
        return int(passes * weight.numel())

    head = skeleton.get_output_embeddings().weight
    experts = model_spec.largest("num_local_experts", "num_experts", "n_routed_experts")
    share = (model_spec.experts_per_token or experts) / experts if experts else 1.0
    layers = {name: weight for name, weight in layer_weights(skeleton).items() if weight.ndim > 1}
    per_token = sum(cost(weight) * (share if ".experts." in name else 1) for name, weight in layers.items())
    query_width = model_spec.heads * model_spec.head_width
    per_pair = 2 * (WITH_BOTH_GRADIENTS if trains else FORWARD) * query_width * len(model_spec.layers)
    total = 0.0
    for examples in steps:
        (pack,) = tree_packs(examples, sum(map(len, examples)))
        scored, pairs = len(set(pack.targets.slots.tolist())), int((pack.positions + 1).sum())
        total += per_token * pack.tokens.size + cost(head) * scored + per_pair * pairs
    return total / len(steps)
