"""The same training, by Luthier and by its peers: the same rows, adapter, optimizer and clipping.

Each returns the time at which training began and at which each step ended.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.measuring import Figures

LEARNING_RATE, RANK, MAX_LENGTH = 2e-4, 16, 4096


def luthier_steps(data: str, model: str, method: str, batch_size: int, epochs: int, **options: Any) -> Figures:
    import luthier

    with tempfile.TemporaryDirectory() as folder:
        options |= {"model": model, "method": method, "batch_size": batch_size, "epochs": epochs, "lr": LEARNING_RATE}
        run = luthier.train(data, out=Path(folder) / "run", eval_rows=0, max_length=MAX_LENGTH, **options)
        began = next(event["time"] for event in run.events("phase") if event["name"] == "Training")
        steps = run.events("step")
        return {
            "times": [began, *(step["time"] for step in steps)],
            "precision": run.recipe.runtime.precision,
            "plan": run.events("plan")[0],
            "steps": steps,
        }


def trl_trainer(
    data: str, model: str, method: str, batch_size: int, epochs: int, precision: str, micro_batch: int, folder: str
) -> Any:
    """TRL at its fastest settings: no activation checkpointing, rows grouped by length, 16-bit weights if fast."""
    import datasets
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
    from trl import SFTConfig, SFTTrainer

    datasets.disable_caching()
    dtype = torch.bfloat16 if precision == "bf16" and method != "full" else torch.float32
    loading: dict[str, Any] = {}
    if method == "qlora":
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        loading = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)}
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **loading)
    settings = SFTConfig(
        output_dir=folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch_size // micro_batch,
        num_train_epochs=epochs,
        learning_rate=LEARNING_RATE,
        max_length=MAX_LENGTH,
        bf16=precision == "bf16",
        use_cpu=not torch.accelerator.is_available(),
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    adapter = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    return lambda: SFTTrainer(
        network,
        settings,
        train_dataset=datasets.Dataset.from_json(data, cache_dir=folder),
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=None if method == "full" else adapter,
    )


def trl_steps(**job: Any) -> Figures:
    import torch
    from transformers import TrainerCallback

    times: list[float] = []

    class Clock(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            times.append(time.time())

        on_step_end = on_train_begin

    with tempfile.TemporaryDirectory() as folder:
        trainer = trl_trainer(folder=folder, **job)()
        trainer.add_callback(Clock())
        trainer.train()
    return {"times": times, "micro_batch": job["micro_batch"]}
