"""The JSON config of a cloud QLoRA script: sections such as `training_config` and `lora_config`."""

from typing import Any

from luthier.recipe.foreign import lora_targets, trainer_arguments, trainer_keys
from luthier.recipe.foreign.translation import Translation

DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 4,
    "learning_rate": 2e-5,
    "lr_scheduler_type": "cosine",
    "warmup_ratio": 0.03,
    "weight_decay": 0.01,
    "max_grad_norm": 0.3,
    "save_steps": 200,
    "save_total_limit": 3,
    "eval_steps": 200,
    "load_best_model_at_end": True,
    "report_to": ["tensorboard"],
}


def translate(config: Translation, devices: int) -> dict[str, Any]:
    sections = ("model", "training", "hardware", "quantization", "lora", "dataset")
    model, arguments, hardware, quantization, lora, dataset = (config.part(f"{name}_config") for name in sections)
    arguments.rules = trainer_keys.RULES
    model.ignore("use_cache")
    quantization.ignore("bnb_4bit_compute_dtype")
    lora.ignore("task_type")
    training = trainer_arguments.training(arguments, devices, **DEFAULTS)
    rope, four_bit, eight_bit = (
        model.take("rope_scaling"),
        quantization.switch("load_in_4bit", True),
        quantization.switch("load_in_8bit"),
    )
    order = dataset.take("sort_by_field", "prompt_number")
    return {
        "model": {
            "name": model.required("model_name_or_path"),
            "config": {"rope_scaling": rope} if rope else None,
            "attention": hardware.take("attn_implementation", "eager"),
        },
        "data": {"order": f"by:{order}" if order else "file", "train_on": "all", "pack_text": False},
        "method": "qlora" if four_bit or eight_bit else "lora",
        "quantization": {
            "bits": 8 if eight_bit else 4,
            "type": quantization.take("bnb_4bit_quant_type"),
            "double": quantization.switch("bnb_4bit_use_double_quant", True),
        },
        "lora": {
            "rank": lora.number("r", 16),
            "alpha": lora.number("lora_alpha", 32),
            "dropout": lora.number("lora_dropout", 0.05),
            "bias": lora.take("bias"),
            **lora_targets.targets(lora, "target_modules", "q_proj,k_proj,v_proj,o_proj"),
        },
        "training": training,
        "optimizer": trainer_arguments.optimizer(arguments, **DEFAULTS),
        **trainer_arguments.schedule_of_chores(arguments, training, **DEFAULTS),
        "runtime": {
            "precision": trainer_arguments.precision(hardware, "fp16"),
            "activation_checkpointing": hardware.switch("gradient_checkpointing", True),
        },
        "markers": {"while_training": "TRAINING_ACTIVE", "when_done": "RESEARCH_TRAINING_ONLY"},
        "export": [
            # An adapter would lose the scaling.
            {"to": "merged", "out": "{run}/merged"} if rope else {"to": "adapter", "out": "{run}/lora_adapter"},
            {"to": "tokenizer", "out": "{run}/tokenizer"},
            {"to": "recipe", "out": "{run}/training_config.json"},
        ],
    }
