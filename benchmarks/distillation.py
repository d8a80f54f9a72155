"""Distilling the 360M model into the 135M one, beside a plain padded Transformers loop with full logits."""

import argparse
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.measuring import Figures, measure, print_table, seconds_per_step
from benchmarks.turns import measure_in_turns
from benchmarks.workloads import LARGER, SMALL, WORKLOADS, add_data_arguments, write_rows
from luthier.hardware.devices import find_device

ALPHA, TEMPERATURE, BATCH_SIZE = 0.5, 2.0, 16


def plain_steps(data: str, model: str, teacher: str, epochs: int, precision: str, micro_batch: int) -> Figures:
    import torch
    from peft import LoraConfig, get_peft_model
    from torch.nn.functional import cross_entropy, kl_div
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM, AutoTokenizer

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    dtype, tokenizer = torch.bfloat16 if precision == "bf16" else torch.float32, AutoTokenizer.from_pretrained(model)
    student, master = (AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device) for name in (model, teacher))
    student = get_peft_model(student, LoraConfig(r=peers.RANK, lora_alpha=2 * peers.RANK, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in student.parameters() if each.requires_grad], peers.LEARNING_RATE)

    def encode(row: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"][:-1])
        prompt = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        return tokens, torch.arange(len(tokens)) >= prompt

    rows = sorted(
        (encode(json.loads(line)) for line in Path(data).read_text().splitlines()), key=lambda row: len(row[0])
    )
    times = [time.time()]
    for start in list(range(0, len(rows), BATCH_SIZE)) * epochs:
        step = rows[start : start + BATCH_SIZE]
        total = sum(int(trained.sum()) for _, trained in step)
        for first in range(0, len(step), micro_batch):
            columns = zip(*step[first : first + micro_batch], strict=True)
            tokens, trained = (pad_sequence(list(column), batch_first=True).to(device) for column in columns)
            with torch.no_grad():
                theirs = master(tokens, use_cache=False).logits[:, :-1][trained[:, 1:]].float()
            ours = student(tokens, use_cache=False).logits[:, :-1][trained[:, 1:]].float()
            softened = ((each / TEMPERATURE).log_softmax(-1) for each in (ours, theirs))
            divergence = kl_div(*softened, log_target=True, reduction="sum")
            supervised = cross_entropy(ours, tokens[trained], reduction="sum")
            ((ALPHA * TEMPERATURE**2 * divergence + (1 - ALPHA) * supervised) / total).backward()
        float(torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0))  # Reading the norm waits for the device.
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.time())
    return {"times": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1, help="the last one is timed")
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[1, 2, 4], help="the plain loop's fastest counts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LUTHIER_CACHE"] = folder
        data = write_rows(WORKLOADS["maths"].rows(arguments, arguments.steps), Path(folder, "rows.jsonl"))
        job = {"data": str(data), "model": SMALL, "epochs": arguments.epochs}
        ours = {"method": "lora", "batch_size": BATCH_SIZE, **job}
        precision = measure(peers.arithmetic, **ours, teacher=LARGER)["runtime"]["precision"]
        sides = {
            "Luthier": partial(peers.luthier_steps, **ours, teacher=LARGER),
            "Luthier, cached": partial(peers.luthier_steps, **ours, teacher=LARGER, set={"teacher.cache_top_k": 64}),
            "Luthier, no teacher": partial(peers.luthier_steps, **ours),
        } | {
            f"plain loop, micro-batch {size}": partial(
                plain_steps, **job, teacher=LARGER, precision=precision, micro_batch=size
            )
            for size in arguments.micro_batch
        }
        results = measure_in_turns(sides, on_cpu=find_device("auto").type == "cpu")
    lines = (
        [name, f"{seconds_per_step(figures, arguments.epochs):.3g}", f"{figures['peak_bytes'] / 1e9:.2f}"]
        for name, figures in results.items()
    )
    print_table(["", "s/step", "Peak GB"], lines)


if __name__ == "__main__":
    main()
