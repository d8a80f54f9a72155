"""Settings that cannot work together are refused, and settings without effect are named."""

import torch

from luthier.errors import InputError, require
from luthier.model.blueprint import Blueprint
from luthier.recipe.schema import Galore, Lora, Quantization, Recipe, Runtime


def idle_settings(recipe: Recipe) -> list[str]:
    optimizer, lora = recipe.optimizer, recipe.lora
    default_lora = lora.replace(alpha=None if lora.alpha == 2 * lora.rank else lora.alpha) == Lora()
    cases = {
        "The LoRA settings have no effect, since the method is full.": recipe.method == "full" and not default_lora,
        "The quantization settings have no effect, since the method is not qlora.": recipe.method != "qlora"
        and recipe.quantization != Quantization(),
        "8-bit weights have no quantization type and no double quantization.": recipe.quantization.bits == 8
        and recipe.quantization != Quantization(bits=8),
        "The GaLore settings have no effect with this optimizer.": "galore" not in optimizer.name
        and optimizer.galore != Galore(),
        "Adafactor uses neither betas nor eps.": optimizer.name == "adafactor"
        and (optimizer.betas, optimizer.eps) != ((0.9, 0.999), 1e-8),
        "The constant schedule has no warm-up. For one, use constant_with_warmup.": optimizer.schedule == "constant"
        and optimizer.warmup,
        "runtime.compile has no effect, since runtime.fast_path is off.": recipe.runtime.compile
        and not recipe.runtime.fast_path,
        "eval.every has no effect, since nothing is held out.": recipe.eval.every and recipe.eval.rows == 0,
    }
    return [notice for notice, applies in cases.items() if applies]


def with_stored_quantization(recipe: Recipe, blueprint: Blueprint, notices: list[str]) -> Recipe:
    if not blueprint.is_quantized:
        return recipe
    stored = blueprint.config.quantization_config
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    if recipe.method == "full" or stored.get("quant_method", "bitsandbytes") != "bitsandbytes":
        raise InputError(
            f"{recipe.model.name}: is quantized already. Only bitsandbytes checkpoints can be trained, and only with "
            "--method qlora. Otherwise name the model that it was made from."
        )
    own = Quantization(bits=8)
    if stored.get("load_in_4bit"):
        own = Quantization(
            type=stored.get("bnb_4bit_quant_type", "fp4"), double=bool(stored.get("bnb_4bit_use_double_quant"))
        )
    if (recipe.method, recipe.quantization) != ("qlora", own):
        notices.append(f"The model is stored in {own.bits} bits, and is trained with QLoRA as it is stored.")
    return recipe.replace(method="qlora", quantization=own)


def _named_places(runtime: Runtime) -> list[int | str]:
    return [*(runtime.device_map.values() if isinstance(runtime.device_map, dict) else ()), *(runtime.max_memory or ())]


def require_compatible(recipe: Recipe, blueprint: Blueprint, device: torch.device, ranks: int) -> None:
    name, method, lora = recipe.optimizer.name, recipe.method, recipe.lora
    four_bit = method == "qlora" and recipe.quantization.bits == 4
    sharded, loftq = recipe.runtime.shard and ranks > 1, lora.loftq and method != "full"
    refusals = {
        "GaLore is for full fine-tuning. Use --method full, or optimizer.name=adamw with an adapter.": "galore" in name
        and method != "full",
        "galore_8bit needs a CUDA GPU. Use optimizer.name=galore.": name == "galore_8bit" and device.type != "cuda",
        f"{name} does not work on sharded weights. Use optimizer.name=adamw, whose state --shard splits.": sharded
        and name != "adamw",
        "DoRA and 8-bit weights do not work with --shard. Use --devices alone.": sharded
        and method != "full"
        and (lora.dora or (method == "qlora" and not four_bit)),
        "LoftQ corrects 4-bit rounding. Use --method qlora with 4 bits, or turn lora.loftq off.": loftq
        and not four_bit,
        "LoftQ needs the weights from before quantization. Name that model, or turn lora.loftq off.": loftq
        and blueprint.is_quantized,
        "LoftQ does not work with DoRA. Turn lora.loftq or lora.dora off.": loftq and lora.dora,
        "For LoftQ, set lora.loftq=true in place of init_lora_weights.": lora.options.get("init_lora_weights")
        == "loftq",
        "runtime.device_map or max_memory names a GPU, but this run is on the CPU. Remove them.": device.type == "cpu"
        and any(str(place) not in ("cpu", "disk") for place in _named_places(recipe.runtime)),
        "Several processes need CPUs or CUDA GPUs. Use --devices 1, or runtime.device=cpu.": ranks > 1
        and device.type == "mps",
        f"--devices {recipe.runtime.devices}: this machine has {torch.cuda.device_count()} GPUs. Lower it.": device.type
        == "cuda"
        and recipe.runtime.devices > torch.cuda.device_count(),
    }
    if refusal := next((message for message, applies in refusals.items() if applies), None):
        raise InputError(refusal)
    if method == "qlora" or "8bit" in name:
        require("bitsandbytes", "Training with 4 or 8 bits", "quantization")
    if "galore" in name:
        require("galore_torch", "GaLore", "galore")
