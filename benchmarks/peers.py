"""The same training, by Luthier and by its peers: the same rows, adapter, optimizer and clipping.

Each returns the time at which training began and at which each step ended.
"""

import json
import sys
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
        run = luthier.train(data, out=Path(folder) / "run", eval_rows=0, **{"max_length": MAX_LENGTH} | options)
        began = next(event["time"] for event in run.events("phase") if event["name"] == "Training")
        steps = run.events("step")
        return {
            "times": [began, *(step["time"] for step in steps)],
            "plan": run.events("plan")[0],
            "steps": steps,
        }


def arithmetic(data: str, model: str, method: str, batch_size: int, epochs: int, **options: Any) -> Figures:
    """A step's useful operations, the runtime that Luthier picks, and the size at which plain products are fastest."""
    from luthier.model.runtime import matmul_rate
    from luthier.recipe.loading import load_recipe
    from luthier.training.plan import plan_training
    from luthier.training.timing import step_flops

    settings = options.pop("set", ())
    options |= {"data": data, "model": model, "method": method, "batch_size": batch_size, "max_length": MAX_LENGTH}
    (plan,) = plan_training(load_recipe(None, options | {"epochs": epochs, "eval_rows": 0}, settings), lambda _: None)
    sizes = (512, 1024, 2048) if plan.hardware["device"] == "cpu" else (4096, 16384, 65536)
    return {
        "flops": step_flops(plan),
        "runtime": plan.recipe.runtime.model_dump(),
        "width": plan.model_spec.width,
        "tokens": max(sizes * 2, key=lambda tokens: matmul_rate(plan.runtime, plan.model_spec.width, tokens)),
    }


def plain_model(model: str, method: str, dtype: Any) -> tuple[Any, Any]:
    """With the adapter for TRL to add."""
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    loading: dict[str, Any] = {}
    if method == "qlora":
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        loading = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **nf4)}
    adapter = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **loading), None if method == "full" else adapter


def _unsloth_model(model: str, method: str, dtype: Any) -> tuple[Any, None]:
    from unsloth import FastLanguageModel

    options = {"load_in_4bit": method == "qlora", "full_finetuning": method == "full", "dtype": dtype}
    network, _ = FastLanguageModel.from_pretrained(model, MAX_LENGTH, use_gradient_checkpointing=False, **options)
    if method != "full":
        adapter = {"r": RANK, "lora_alpha": 2 * RANK, "use_gradient_checkpointing": False}
        network = FastLanguageModel.get_peft_model(network, **adapter)
    return network, None


def trl_trainer(
    data: str,
    model: str,
    method: str,
    batch_size: int,
    epochs: int,
    precision: str,
    micro_batch: int,
    folder: str,
    **changes: Any,
) -> Any:
    """TRL at its fastest settings: no activation checkpointing, rows grouped by length, 16-bit weights if fast."""
    import datasets
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    from luthier.hardware.devices import DTYPES

    datasets.disable_caching()
    dtype = DTYPES["fp32" if method == "full" else precision]
    network, adapter = (_unsloth_model if "unsloth" in sys.modules else plain_model)(model, method, dtype)
    common = trl_settings(folder, precision, batch_size, micro_batch) | {"num_train_epochs": epochs} | changes
    settings = SFTConfig(**common, max_length=MAX_LENGTH, train_sampling_strategy="group_by_length")
    return lambda: SFTTrainer(
        network,
        settings,
        train_dataset=datasets.Dataset.from_json(data, cache_dir=folder),
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=adapter,
    )


def trl_settings(folder: str, precision: str, batch_size: int, micro_batch: int) -> dict[str, Any]:
    import torch

    return {
        "output_dir": folder,
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch_size // micro_batch,
        "num_train_epochs": 1,
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "use_cpu": not torch.accelerator.is_available(),
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def clock(times: list[float]) -> Any:
    """A callback that notes when training begins and when each step ends."""
    import torch
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            times.append(time.time())

        on_step_end = on_train_begin

    return Clock()


def trl_steps(**job: Any) -> Figures:
    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        trainer = trl_trainer(folder=folder, **job)()
        trainer.add_callback(clock(times))
        trainer.train()
    return {"times": times, "micro_batch": job["micro_batch"]}


def peft_steps(
    data: str, model: str, method: str, batch_size: int, epochs: int, precision: str, micro_batch: int
) -> Figures:
    """A plain loop over Transformers and PEFT, with 16-bit weights, a fused optimizer and rows sorted by length."""
    import torch
    from peft import get_peft_model
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoTokenizer

    from luthier.hardware.devices import DTYPES

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    network, adapter = plain_model(model, method, DTYPES["fp32" if method == "full" else precision])
    scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
    network = (get_peft_model(network, adapter) if adapter else network).to(device).train()
    trained, tokenizer = (
        [each for each in network.parameters() if each.requires_grad],
        AutoTokenizer.from_pretrained(model),
    )
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

    def tokenized(row: dict[str, Any]) -> tuple[Any, Any]:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor(
            tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"][:MAX_LENGTH]
        )
        return tokens, tokens.masked_fill(torch.arange(len(tokens)) < len(prompt), -100)

    rows = sorted(map(tokenized, map(json.loads, Path(data).read_text().splitlines())), key=lambda row: -len(row[0]))
    times = [time.time()]
    for first in [*range(0, len(rows), batch_size)] * epochs:
        for start in range(first, min(first + batch_size, len(rows)), micro_batch):
            tokens, labels = zip(*rows[start : start + micro_batch], strict=True)
            # Padding is on the right, where a causal model needs no mask, and so can use its fastest attention.
            inputs = {"input_ids": pad_sequence(tokens, True), "labels": pad_sequence(labels, True, -100)}
            with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
                loss = network(**{name: each.to(device) for name, each in inputs.items()}, use_cache=False).loss
            scaler.scale(loss * micro_batch / batch_size).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        norm.item()  # The step has ended on the device too.
        times.append(time.time())
    return {"times": times, "micro_batch": micro_batch}


def unsloth_steps(**job: Any) -> Figures:
    import unsloth  # noqa: F401 (it patches TRL and Transformers, and must be imported before them)

    return trl_steps(**job)
