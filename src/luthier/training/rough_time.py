"""How long a stage will take, from its arithmetic alone. A dry run measures it instead."""

from luthier.hardware.devices import DTYPES, find_device
from luthier.hardware.timing import product_rate
from luthier.model.building import training_skeleton
from luthier.model.flops import useful_flops
from luthier.recipe.schema import Runtime
from luthier.sequences.group import examples_of
from luthier.training.plan import Plan

SHARE_OF_MATMUL_RATE = 0.6


def step_flops(plan: Plan) -> float:
    """The mean FLOPs of the first steps."""
    skeleton, steps = training_skeleton(plan.recipe, plan.blueprint), list(map(examples_of, plan.sampled_steps))
    return useful_flops(skeleton, plan.blueprint, steps) + plan.objective.flops(steps)


def matmul_rate(runtime: Runtime, width: int, tokens: int = 512) -> float:
    device, dtype = find_device(runtime.device), DTYPES[runtime.precision]
    return product_rate(device, min(width, 2048), dtype, runtime.matmul == "onednn", tokens)


def rough_seconds(plan: Plan) -> float:
    gpus = plan.hardware["ranks"] if plan.hardware["device"] == "cuda" else 1  # Ranks on a CPU share its cores.
    rate = matmul_rate(plan.recipe.runtime, plan.blueprint.width)
    return plan.steps * step_flops(plan) / (SHARE_OF_MATMUL_RATE * gpus * rate)
