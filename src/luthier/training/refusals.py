"""Settings that cannot work together or do not fit the memory are refused, and those without effect are named."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from luthier.display import file_size
from luthier.errors import InputError, require
from luthier.kernels.cpu.library import why_missing
from luthier.model.building import training_skeleton
from luthier.model.memory import Estimator
from luthier.model.runtime import suits_native
from luthier.objectives.base.objective import objective_of
from luthier.recipe.resolved import ResolvedRecipe
from luthier.recipe.schema import (
    Episodes,
    Galore,
    Lora,
    Loss,
    Optimizer,
    Quantization,
    Recipe,
    Rewards,
    SamplingSettings,
    Teacher,
)
from luthier.weights.model_spec import ModelSpec
from luthier.weights.quantization import require_offline


def _idle_loss_settings(recipe: Recipe) -> list[str]:
    given = {key for key, value in recipe.loss if value not in (getattr(Loss(), key), 0)}
    name, used = str(recipe.objective), set(objective_of(recipe).spec.loss_keys)
    if (name, recipe.loss.variant) == ("dpo", "ipo"):
        name, used = "dpo with the variant ipo", used - {"label_smoothing"}
    return [f"loss.{key} has no effect, since the objective is {name}." for key in sorted(given - used)]


def _idle_sampling_settings(recipe: Recipe) -> Iterator[str]:
    sampling, rewards, used = recipe.sampling, recipe.rewards, set[str]()
    if recipe.episodes.max_turns != Episodes().max_turns and not recipe.episodes.are_on:
        yield "--max-turns has no effect without --tool or --environment."
    if objective_of(recipe).spec.row_type == "prompts":
        if recipe.loss.clip != Loss().clip and sampling.updates == 1:
            yield "loss.clip has no effect, since each sample is used for one update. See sampling.updates."
        for name in (name for name in rewards.use if name.startswith("length:")):
            if int(name.removeprefix("length:")) >= sampling.max_new_tokens:
                yield f"The reward {name} has no effect, since --max-new-tokens is {sampling.max_new_tokens}."
        if rewards.criteria and not any(name.startswith("judge:") for name in rewards.use):
            yield "rewards.criteria has no effect, since no reward is a judge."
        return
    if rewards != Rewards():
        yield f"--reward has no effect, since the objective is {recipe.objective}. It needs --objective grpo."
    if (teacher := recipe.teacher) and teacher.on_policy:
        used = {"samples", "max_new_tokens", "temperature"}
    elif teacher and teacher.unlabelled:
        used = {"max_new_tokens"}
    for key, value in sampling:
        if key not in used and value != getattr(SamplingSettings(), key):
            yield f"sampling.{key} has no effect, since it is for --objective grpo or --on-policy."


def _idle_teacher_settings(teacher: Teacher | None) -> Iterator[str]:
    if teacher and teacher.system is not None and not teacher.unlabelled:
        yield "teacher.system has no effect without --unlabelled."
    for key in ("temperature", "divergence", "cache_top_k") if teacher and not teacher.scores else ():
        if getattr(teacher, key):
            yield f"teacher.{key} has no effect, since only the teacher's written answers are trained on."
    for key in ("alpha", "quantization", "revision") if teacher and teacher.is_remote else ():
        if getattr(teacher, key):
            yield f"teacher.{key} has no effect on a server."


def idle_settings(recipe: Recipe) -> list[str]:
    """A notice for each setting that has no effect."""
    optimizer, lora, quantization = recipe.optimizer, recipe.lora, recipe.quantization
    notices = [*_idle_loss_settings(recipe), *_idle_sampling_settings(recipe), *_idle_teacher_settings(recipe.teacher)]
    if recipe.method == "full" and lora not in (Lora(), Lora(alpha=2 * lora.rank)):
        notices.append("The LoRA settings have no effect, since the method is full.")
    if recipe.method == "full" and optimizer.lora_plus not in (None, 1):
        notices.append("optimizer.lora_plus has no effect, since the method is full.")
    if recipe.model.config and recipe.method != "full":
        notices.append("An adapter cannot carry model.config. To use the model outside Luthier, export it merged.")
    if recipe.method != "qlora" and quantization != Quantization():
        notices.append("The quantization settings have no effect, since the method is not qlora.")
    if quantization.bits == 8 and quantization != Quantization(bits=8):
        notices.append("8-bit weights have no quantization type and no double quantization.")
    if "galore" not in optimizer.name and optimizer.galore != Galore():
        notices.append("The GaLore settings have no effect with this optimizer.")
    if optimizer.name == "adafactor" and (optimizer.betas, optimizer.eps) != (Optimizer().betas, Optimizer().eps):
        notices.append("Adafactor uses neither betas nor eps.")
    if optimizer.schedule == "constant" and optimizer.warmup:
        notices.append("The constant schedule has no warm-up. For one, use constant_with_warmup.")
    if recipe.runtime.compile and not recipe.runtime.fast_path:
        notices.append("runtime.compile has no effect, since runtime.fast_path is off.")
    if recipe.eval.every and recipe.eval.rows == 0:
        notices.append("eval.every has no effect, since nothing is held out.")
    if recipe.training.steps and recipe.training.epochs:
        notices.append(f"Both steps and epochs are set. The run takes {recipe.training.steps:,} steps.")
    return notices


def with_stored_quantization(recipe: Recipe, model_spec: ModelSpec, notices: list[str]) -> Recipe:
    if not (stored := model_spec.stored_quantization):
        return recipe
    if model_spec.is_widened:
        name = stored["quant_method"].upper()
        if recipe.method == "qlora":
            cause, fix = f"is stored in {name}, which cannot be quantized again.", "Use --method lora, or name"
            raise InputError(recipe.model.name, cause, f"{fix} the model that it was made from.", key="method")
        notices.append(f"The model is stored in {name}, which cannot be trained through, so its weights are widened.")
        return recipe
    if recipe.method == "full" or stored.get("quant_method", "bitsandbytes") != "bitsandbytes":
        cause = "is quantized already. Only FP8, MXFP4 and, with --method qlora, bitsandbytes checkpoints are trained."
        raise InputError(recipe.model.name, cause, "Otherwise name the model that it was made from.")
    own = Quantization(bits=8)
    if stored.get("load_in_4bit"):
        is_double = bool(stored.get("bnb_4bit_use_double_quant"))
        own = Quantization(type=stored.get("bnb_4bit_quant_type", "fp4"), double=is_double)
    if (recipe.method, recipe.quantization) != ("qlora", own):
        notices.append(f"The model is stored in {own.bits} bits, and is trained with QLoRA as it is stored.")
    return recipe.replace(method="qlora", quantization=own)


def _conflicts(recipe: Recipe, model_spec: ModelSpec, device: torch.device, ranks: int) -> Iterator[tuple[str, ...]]:
    """The key, the cause and the fix of each setting that does not work with the others."""
    name, method, lora, runtime = recipe.optimizer.name, recipe.method, recipe.lora, recipe.runtime
    sharded, loftq = runtime.shard and ranks > 1, lora.loftq and method != "full"
    bits = recipe.quantization.bits if method == "qlora" else None
    if "galore" in name and method != "full":
        yield "method", "GaLore is for full fine-tuning.", "Use --method full, or optimizer.name=adamw with an adapter."
    if name == "galore_8bit" and device.type != "cuda":
        yield "optimizer.name", "galore_8bit needs a CUDA GPU.", "Use optimizer.name=galore."
    if "8bit" in name and device.type == "mps":
        yield "optimizer.name", f"{name} does not work on Apple's GPUs.", "Use optimizer.name=adamw or adafactor."
    if sharded and name != "adamw":
        fix = "Use optimizer.name=adamw, whose state --shard splits."
        yield "optimizer.name", f"{name} does not work on sharded weights.", fix
    if sharded and method != "full" and (lora.dora or bits == 8):
        yield "runtime.shard", "DoRA and 8-bit weights do not work with --shard.", "Use --devices alone."
    if loftq and bits != 4:
        yield "lora.loftq", "LoftQ corrects 4-bit rounding.", "Use --method qlora with 4 bits, or turn lora.loftq off."
    if loftq and model_spec.is_quantized:
        fix = "Name that model, or turn lora.loftq off."
        yield "lora.loftq", "LoftQ needs the weights from before quantization.", fix
    if loftq and lora.dora:
        yield "lora.loftq", "LoftQ does not work with DoRA.", "Turn lora.loftq or lora.dora off."
    if lora.options.get("init_lora_weights") == "loftq":
        yield "lora.options", "PEFT's own LoftQ is not used.", "Set lora.loftq=true in place of init_lora_weights."
    places = set(runtime.device_map.values()) if isinstance(runtime.device_map, dict) else set()
    if device.type == "cpu" and set(map(str, [*places, *(runtime.max_memory or ())])) - {"cpu", "disk"}:
        cause = "runtime.device_map or max_memory names a GPU, but this run is on the CPU."
        yield "runtime.device_map", cause, "Remove them."
    if "disk" in places or ("cpu" in places and len(places) > 1):
        cause = "runtime.device_map offloads layers, which cannot be trained through."
        yield "runtime.device_map", cause, "Name only GPUs, or leave it out to be told what would fit."
    if ranks > 1 and recipe.search:
        yield "runtime.devices", "A search runs in one process.", "Tune on one device, then train its recipe on more."
    if ranks > 1 and device.type == "mps":
        yield "runtime.devices", "Several processes need CPUs or CUDA GPUs.", "Use --devices 1, or runtime.device=cpu."
    if device.type == "cuda" and runtime.devices > (gpus := torch.cuda.device_count()):
        yield "runtime.devices", f"--devices is {runtime.devices}, but this machine has {gpus} GPUs.", "Lower it."


def against_int8(recipe: Recipe, model_spec: ModelSpec, device: torch.device, ranks: int) -> str | None:
    """Why the frozen layers' products cannot be in int8, if they cannot."""
    if recipe.method == "full" and not recipe.encoder.frozen_top:
        return "full fine-tuning has no frozen layers"
    if not suits_native(recipe.runtime, model_spec, device) or (recipe.runtime.shard and ranks > 1):
        return "it needs a Llama-shaped model on a CPU, with the fast path on, and neither compiling nor sharding"
    if recipe.lora.dora or (recipe.applied_quantization and recipe.applied_quantization.bits == 8):
        return "it does not go with DoRA, or with weights that bitsandbytes holds in 8 bits"
    return why_missing() and f"it needs Luthier's CPU kernels, and {why_missing()}"


def require_compatible(recipe: Recipe, model_spec: ModelSpec, device: torch.device, ranks: int) -> None:
    for key, cause, fix in _conflicts(recipe, model_spec, device, ranks):
        raise InputError(cause=cause, fix=fix, key=key)
    # A resolved recipe also says what to use beside int8, and goes on with that wherever it is resumed.
    is_asked_for = recipe.runtime.precision == "int8" and recipe.runtime.beside_int8 == "auto"
    if is_asked_for and (reason := against_int8(recipe, model_spec, device, ranks)):
        raise InputError("--precision int8", f"cannot be used: {reason}.", "Leave it out.", key="runtime.precision")
    if recipe.method == "qlora" or "8bit" in recipe.optimizer.name:
        require_offline("bitsandbytes", "Training with 4 or 8 bits", "quantization")
    if recipe.search:
        require("optuna", "A search", "tune")
    if "galore" in recipe.optimizer.name:
        require_offline("galore_torch", "GaLore", "galore")


DEVICE_COUNTS = (2, 4, 8, 16, 32, 64)
LENGTHS = (16384, 8192, 4096, 3072, 2048, 1536, 1024, 768, 512, 384, 256, 128)


def _other_settings(asked: Estimator, model_spec: ModelSpec) -> Iterator[tuple[str, Estimator]]:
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
    if recipe.method != "qlora" and not model_spec.stored_quantization:
        yield "--method qlora", asked._replace(recipe=recipe.replace(method="qlora"))
    if runtime.floats == "fp32" and recipe.method != "full":
        yield "--precision bf16", asked._replace(runtime=runtime.replace(precision="bf16"))


def _sharded(asked: Estimator) -> Iterator[tuple[str, Estimator]]:
    if asked.device.type == "cuda" and not asked.runtime.device_map:
        sharded = asked._replace(runtime=asked.runtime.replace(shard=True))
        for ranks in DEVICE_COUNTS:
            yield f"--devices {ranks} --shard", sharded._replace(workload=asked.workload._replace(ranks=ranks))


def _shortened(asked: Estimator) -> Iterator[tuple[str, Estimator]]:
    workload = asked.workload
    for length in (each for each in LENGTHS if each * workload.group_size < workload.longest):
        shorter = workload._replace(typical=min(workload.typical, length), longest=length * workload.group_size)
        yield f"--max-length {length}", asked._replace(workload=shorter)


def too_large(asked: Estimator, model_spec: ModelSpec, skeleton: Any, limit: float) -> InputError:
    def least(other: Estimator) -> float:
        recipe = other.recipe
        assert isinstance(recipe, ResolvedRecipe)
        is_alike = (recipe.method == "full") == (asked.recipe.method == "full")
        return other.least(other.estimate(model_spec, skeleton if is_alike else training_skeleton(recipe, model_spec)))

    need = asked.estimate(model_spec, skeleton)
    sizes = {flags: least(other) for flags, other in _other_settings(asked, model_spec)}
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
    needed = f"This run needs about {file_size(asked.least(need))} on {asked.device.type}"
    fix = f"{advice} Or try {' or '.join(others)}. If there is more memory, set runtime.{key}."
    return InputError(cause=f"{needed}, and there are {file_size(limit)} to use.", fix=fix)
