"""The memory plans of models too large to run here, beside what a whole run allocates as fake tensors.

Fake tensors have shapes and no content. The count leaves out the allocator's slack, kernels' workspaces and loading.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import Figures, measure, print_table
from benchmarks.random_models import config_of, write_tokenizer
from benchmarks.workloads import add_data_arguments, long_rows, maths_rows, write_rows


class Case(NamedTuple):
    size: str
    method: str
    gigabytes: int
    ranks: int = 1
    long_rows: bool = False


CASES = {
    "8b-qlora": Case("8b", "qlora", 16),
    "8b-qlora-long": Case("8b", "qlora", 16, long_rows=True),
    "8b-lora-24": Case("8b", "lora", 24),
    "8b-lora-80": Case("8b", "lora", 80),
    "8b-full-sharded": Case("8b", "full", 40, 8),
    "70b-lora-sharded": Case("70b", "lora", 40, 8),
}
SIZES = {
    "Limit GB": "memory_limit_bytes",
    "Estimate GB": "memory_estimate_bytes",
    "Probe GB": "probe_bytes",
    "Step GB": "step_bytes",
    "Verdict GB": "verdict_bytes",
    "Predict GB": "predict_bytes",
}
BOUNDS = dict.fromkeys(("probe_bytes", "step_bytes"), "memory_estimate_bytes")
BOUNDS |= dict.fromkeys(("verdict_bytes", "predict_bytes"), "memory_limit_bytes")  # Decoding takes what is free.


def peaks(data: str, model: str, method: str, gigabytes: float, ranks: int) -> Figures:
    from benchmarks import fake_gpu
    from luthier.recipe.loading import load_recipe
    from luthier.training.plan import plan_training

    os.environ["WORLD_SIZE"] = str(ranks)
    options = {"data": data, "model": model, "method": method, "batch_size": 16 * ranks, "eval_rows": 0, "epochs": 1}
    with fake_gpu.card(gigabytes * 10**9):
        (plan,) = plan_training(load_recipe(None, options, {"runtime.shard": ranks > 1}), lambda _: None)
    return {**plan.hardware, **fake_gpu.whole_run(plan)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    if not arguments.maths:
        parser.error("it needs --maths")

    def line(name: str) -> list[str]:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            config_of(case.size).save_pretrained(folder)
            write_tokenizer(Path(folder), [arguments.maths])
            rows = long_rows(arguments.maths)[:2] if case.long_rows else maths_rows(arguments.maths)[: 16 * case.ranks]
            data = str(write_rows(rows, Path(folder, "rows.jsonl")))
            found = measure(
                peaks, data=data, model=folder, method=case.method, gigabytes=case.gigabytes, ranks=case.ranks
            )
        over = [key for key, bound in BOUNDS.items() if found.get(key, 0) > found[bound]]
        if over:
            raise SystemExit(f"{name} is over its plan in {', '.join(over)}: {found}")
        sizes = [f"{found[key] / 1e9:.1f}" if key in found else "" for key in SIZES.values()]
        pack = f"{found['largest_pack']:,}{', recomputed' if found['activation_checkpointing'] else ''}"
        return [name, f"{case.ranks} x {case.gigabytes}", pack, *sizes, str(found.get("decoded_rows", ""))]

    header = ["Case", "GPUs x GB", "Pack's tokens", *SIZES, "Rows decoded at once"]
    print_table(header, map(line, arguments.cases))


if __name__ == "__main__":
    main()
