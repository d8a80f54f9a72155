"""`luthier doctor`: each fast path is tried on a small random model. The report names no person, host or path."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from luthier.display import Progress
from luthier.errors import first_line
from luthier.generation.engine import compare_with_plain
from luthier.hardware.devices import WIDEST_TIMED, device_name, find_device, memory_limit
from luthier.hardware.world import World
from luthier.kernels.cpu.library import build_name
from luthier.kernels.table import TABLE, Check
from luthier.model.building import build_model
from luthier.model.folding import can_fold, fold
from luthier.model.packed_step import packer_for
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.runtime import matmul_rate, resolve_for_width
from luthier.objectives.sft import Supervised
from luthier.recipe.resolved import ResolvedRuntime, resolve, resolve_data
from luthier.recipe.schema import BaseModelSpec, Optimizer, Recipe, Runtime
from luthier.runs.diagnosis import CheckResult, Diagnosis
from luthier.sequences.rows import Example, singly
from luthier.training.language_learner import Accumulator
from luthier.training.optimizers import Updater
from luthier.version import __version__
from luthier.weights.model_spec import read_model_spec

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # One that every attention kernel has.
    "initializer_range": 0.05,  # Large enough that a wrong mask moves the logits.
}


def write_specimen(folder: Path, architecture: str) -> Path:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SIZES)).save_pretrained(folder)
    return folder


def load_specimen(folder: Path, method: str, runtime: ResolvedRuntime, device: torch.device) -> Model:
    asked = Recipe(model=BaseModelSpec(name=str(folder))).replace(method=method)
    model_spec = read_model_spec(asked.model)
    recipe = resolve(asked, resolve_data(asked.data, None), model_spec.width, 100, "text").replace(runtime=runtime)
    return build_model(recipe, model_spec, World(device))[0]


LONGEST, STEPS, RATE, LEAST_FALL = 512, 8, 2e-3, 0.2
NO_BITSANDBYTES = "it needs bitsandbytes, from the extra 'quantization'"


def _outcome(name: str, objection: str | None) -> CheckResult:
    return {"name": name, "status": "fell back" if objection else "used", "detail": objection or ""}


def _left_out(name: str, reason: str) -> CheckResult:
    return {"name": name, "status": "not tried", "detail": reason}


def _path(model: Model, key: str) -> CheckResult:
    path = TABLE[key]
    if key in model.objections or getattr(model.paths, key):
        outcome = _outcome(path.title, model.objections.get(key))
        if key not in model.objections and key == "native":
            outcome["detail"] = f"built for {build_name()}"
        return outcome
    return _left_out(path.title, path.needs)


def _learns(name: str, model: Model, optimizer: Literal["adamw", "adamw_8bit"] = "adamw") -> CheckResult:
    """A few steps on rows that share a beginning, with the paths that are on."""
    rows = [np.array([*range(40), *range(row, 200, 7)], np.int32) for row in range(8)]
    examples = [Example(row, (np.arange(len(row)) > 40).astype(np.float32)) for row in rows]
    accumulator = Accumulator(model.train(), Supervised(), packer_for(model))
    updater = Updater(model, Optimizer(name=optimizer, lr=RATE))
    packed, losses = accumulator.lay_out(singly(examples)), list[float]()
    tokens = sum(len(each.trained) for each in examples)
    while len(losses) < STEPS:
        loss, norm = accumulator.accumulate(packed, tokens, updater.loss_scale)[0]["loss"], updater.gradient_norm()
        if np.isfinite(norm):
            updater.update(RATE, norm)
            losses.append(loss)
        elif not updater.lower_loss_scale():
            return {"name": name, "status": "failed", "detail": "its gradient is not finite"}
    detail = f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {STEPS} steps"
    return {"name": name, "status": "used" if losses[-1] < (1 - LEAST_FALL) * losses[0] else "failed", "detail": detail}


@dataclass
class Checks:
    folder: Path
    runtime: ResolvedRuntime
    device: torch.device

    def _loaded(self, method: str = "lora", architecture: str = "llama") -> Model:
        if not (folder := self.folder / architecture).exists():
            write_specimen(folder, architecture)
        return load_specimen(folder, method, self.runtime, self.device)

    def _probed(self, method: str = "lora", architecture: str = "llama") -> Model:
        model = self._loaded(method, architecture)
        choose_fast_paths(model, LONGEST, remember=False)
        return model

    def _lora(self, name: str) -> Iterator[CheckResult]:
        model = self._probed()
        yield from (_path(model, key) for key, path in TABLE.items() if path.check is not Check.FIRST_ANSWER)
        yield _learns(name, model)

    def _variant(self, name: str, method: str, architecture: str = "llama") -> Iterator[CheckResult]:
        model = self._probed(method, architecture)
        objections = "; ".join(f"{TABLE[key].title}: {why}" for key, why in model.objections.items())
        learnt = _learns(name, model)
        yield _outcome(name, objections) if objections and learnt["status"] == "used" else learnt

    def _qlora(self, name: str) -> Iterator[CheckResult]:
        yield from self._variant(name, "qlora") if find_spec("bitsandbytes") else [_left_out(name, NO_BITSANDBYTES)]

    def _small_optimizer(self, name: str) -> Iterator[CheckResult]:
        if self.device.type == "mps" or not find_spec("bitsandbytes"):
            yield _left_out(name, "it does not run on MPS" if self.device.type == "mps" else NO_BITSANDBYTES)
        else:
            yield _learns(name, self._probed(), "adamw_8bit")

    def _answering(self, name: str) -> Iterator[CheckResult]:
        model = self._probed().requires_grad_(False)
        with torch.no_grad(), model.autocast():
            yield _outcome(name, compare_with_plain(model) if model.paths.tree else "prefix sharing is off")

    def _folding(self, name: str) -> Iterator[CheckResult]:
        if can_fold(model := self._loaded(architecture="gemma2").requires_grad_(False).eval()):
            yield _outcome(name, None if fold(model) else "its logits differ from the plain model's")
        else:
            yield _left_out(name, "they are for a CPU with oneDNN")

    def findings(self, progress: Callable[[str], None]) -> Iterator[CheckResult]:
        checks: dict[str, Callable[[str], Iterator[CheckResult]]] = {
            "LoRA": self._lora,
            "Full fine-tuning": partial(self._variant, method="full"),
            "QLoRA": self._qlora,
            "8-bit AdamW": self._small_optimizer,
            "Soft-capped attention": partial(self._variant, method="lora", architecture="gemma2"),
            TABLE["engine"].title: self._answering,
            "Folded weights": self._folding,
        }
        for name, check in checks.items():
            progress(f"Trying {name}")
            try:
                yield from check(name)
            except Exception as error:  # Whatever breaks here is what a bug report is for.
                yield {"name": name, "status": "failed", "detail": f"{type(error).__name__}: {first_line(error)}"}


PACKAGES = (
    *("torch", "transformers", "peft", "accelerate", "tokenizers", "safetensors", "bitsandbytes", "triton"),
    *("flash-linear-attention", "causal-conv1d", "gguf"),
)
TIMED_TOKENS = {"cpu": 512, "mps": 2048, "cuda": 16384}


def _versions() -> dict[str, str]:
    installed = {name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    builds = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    built = {name: version for name, version in builds.items() if version}
    return {"luthier": __version__, "python": platform.python_version(), **installed, **built}


def diagnose(asked: Runtime, progress: Progress) -> Diagnosis:
    device, notes = find_device(asked.device), list[str]()
    is_native = device.type == "cpu" and not asked.compile and asked.precision != "fp16"
    runtime = resolve_for_width(asked, WIDEST_TIMED, device, notes, is_native=is_native, may_take_int8=True)
    rate = matmul_rate(runtime, WIDEST_TIMED, TIMED_TOKENS[device.type])
    if device.type == "cpu" and not torch.version.cuda and Path("/dev/nvidiactl").exists():
        notes.append("This machine has an NVIDIA GPU, but this torch has no CUDA. See pytorch.org/get-started.")
    with tempfile.TemporaryDirectory() as folder:
        findings = list(Checks(Path(folder), runtime, device).findings(progress))
    return {
        "ok": all(each["status"] != "failed" for each in findings),
        "system": platform.platform(),
        "versions": _versions(),
        "device": device.type,
        "device_name": device_name(device),
        "gpus": torch.cuda.device_count(),
        "threads": torch.get_num_threads(),
        "memory_limit_bytes": int(memory_limit(runtime, device)),
        "precision": runtime.precision,
        "matmul": runtime.matmul,
        "gflops": rate / 1e9,
        "checks": findings,
        "warnings": notes,
    }
