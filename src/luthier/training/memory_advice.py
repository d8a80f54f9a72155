"""Refusing a run that is too large, with what would fit."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from luthier.display import file_size
from luthier.errors import InputError
from luthier.model.building import training_skeleton
from luthier.model.memory import Estimator
from luthier.recipe.resolved import ResolvedRecipe
from luthier.weights.blueprint import Blueprint

DEVICE_COUNTS = (2, 4, 8, 16, 32, 64)
LENGTHS = (16384, 8192, 4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256, 128)


def _other_settings(asked: Estimator, blueprint: Blueprint) -> Iterator[tuple[str, Estimator]]:
    recipe, runtime = asked.recipe, asked.runtime
    if recipe.runtime.activation_checkpointing is False or recipe.runtime.pack_tokens:
        left_open = recipe.runtime.replace(activation_checkpointing=None, pack_tokens=None)
        flags = "--set runtime.activation_checkpointing=null --set runtime.pack_tokens=null"
        yield flags, asked._replace(recipe=recipe.replace(runtime=left_open))
    if recipe.method == "full":
        if recipe.optimizer.name == "adamw" and asked.device.type != "mps" and not runtime.shard:
            smaller = recipe.replace(optimizer=recipe.optimizer.replace(name="adamw_8bit"))
            yield "--set optimizer.name=adamw_8bit", asked._replace(recipe=smaller)
        yield "--method lora", asked._replace(recipe=recipe.replace(method="lora"))
    if recipe.method != "qlora" and not blueprint.stored_quantization:
        yield "--method qlora", asked._replace(recipe=recipe.replace(method="qlora"))
    if runtime.precision == "fp32" and recipe.method != "full":
        yield "--precision bf16", asked._replace(runtime=runtime.replace(precision="bf16"))


def _sharded(asked: Estimator) -> Iterator[tuple[str, Estimator]]:
    for ranks in DEVICE_COUNTS if asked.device.type == "cuda" and not asked.runtime.device_map else ():
        spread = asked._replace(
            runtime=asked.runtime.replace(shard=True), workload=asked.workload._replace(ranks=ranks)
        )
        yield f"--devices {ranks} --shard", spread


def _shortened(asked: Estimator) -> Iterator[tuple[str, Estimator]]:
    workload = asked.workload
    for length in (each for each in LENGTHS if each * workload.group_size < workload.longest):
        shorter = workload._replace(typical=min(workload.typical, length), longest=length * workload.group_size)
        yield f"--max-length {length}", asked._replace(workload=shorter)


def too_large(asked: Estimator, blueprint: Blueprint, skeleton: Any, limit: float) -> InputError:
    def least(other: Estimator) -> float:
        recipe = other.recipe
        assert isinstance(recipe, ResolvedRecipe)
        is_alike = (recipe.method == "full") == (asked.recipe.method == "full")
        return other.least(other.estimate(blueprint, skeleton if is_alike else training_skeleton(recipe, blueprint)))

    need = asked.estimate(blueprint, skeleton)
    sizes = {flags: least(other) for flags, other in _other_settings(asked, blueprint)}
    fitting = [f"{flags} ({file_size(size)})" for flags, size in sizes.items() if size <= limit]
    for steps, remark in ((_sharded(asked), " each"), (_shortened(asked), ", with longer rows cut")):
        found = (f"{flags} ({file_size(size)}{remark})" for flags, other in steps if (size := least(other)) <= limit)
        fitting += islice(found, 1)
    if fitting:
        advice = f"These would fit: {', '.join(fitting)}."
    else:
        still = ", ".join(f"{flags} needs {file_size(size)}" for flags, size in sizes.items())
        advice = f"No single setting makes it fit{f' ({still})' if still else ''}."
    others = [*asked.extra.advice, "a smaller --model"]
    if (room := limit - (asked.least(need) - need.weights)) > 0 and not asked.extra.advice:
        parameters = sum(each.numel() for each in skeleton.parameters()) * room / need.weights
        others = [f"a --model of up to about {parameters / 1e9:.2g}B parameters"]
    key = "max_memory" if asked.runtime.max_memory and not asked.runtime.memory_gb else "memory_gb"
    return InputError(
        cause=f"This run needs about {file_size(asked.least(need))} on {asked.device.type}, and there are "
        f"{file_size(limit)} to use.",
        fix=f"{advice} Or try {' or '.join(others)}. If there is more memory, set runtime.{key}.",
    )
