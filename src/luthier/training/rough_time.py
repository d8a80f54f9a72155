"""How long a stage will take, from its arithmetic alone. A dry run measures it instead."""

from luthier.kernels.hardware import DTYPES, find_device, product_rate
from luthier.model.flops import useful_flops
from luthier.model.loading import build_skeleton, training_skeleton
from luthier.recipe.schema import Runtime
from luthier.training.plan import Plan

SHARE_OF_MATMUL_RATE = 0.6


def step_flops(plan: Plan) -> float:
    """The mean over the first steps."""
    skeleton, steps = training_skeleton(plan.recipe, plan.blueprint), plan.sampled_steps
    total = sum(useful_flops(skeleton, plan.blueprint, step) for step in steps)
    if plan.teacher:
        frozen = build_skeleton(plan.teacher)
        total += sum(useful_flops(frozen, plan.teacher, step, trains=False) for step in steps)
    return total / len(steps)


def matmul_rate(runtime: Runtime, width: int, tokens: int = 512) -> float:
    device, dtype = find_device(runtime.device), DTYPES[runtime.precision]
    return product_rate(device, min(width, 2048), dtype, runtime.matmul == "onednn", tokens)


def rough_seconds(plan: Plan) -> float:
    gpus = plan.hardware["ranks"] if plan.hardware["device"] == "cuda" else 1  # Ranks on a CPU share its cores.
    rate = matmul_rate(plan.recipe.runtime, plan.blueprint.width)
    return plan.steps * step_flops(plan) / (SHARE_OF_MATMUL_RATE * gpus * rate)
