"""The machine, its versions and the checks' findings. Nothing in it names a person, a host or a path."""

import platform
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from luthier.diagnosis.checks import Checks
from luthier.display import Progress
from luthier.hardware.devices import DTYPES, device_name, find_device
from luthier.hardware.memory import memory_limit
from luthier.hardware.timing import WIDEST_TIMED, product_rate
from luthier.model.precision import resolve_for_width
from luthier.recipe.schema import Runtime
from luthier.runs.diagnosis import Diagnosis
from luthier.version import __version__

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
    runtime = resolve_for_width(asked, WIDEST_TIMED, device, notes)
    is_onednn = runtime.matmul == "onednn"
    rate = product_rate(device, WIDEST_TIMED, DTYPES[runtime.precision], is_onednn, TIMED_TOKENS[device.type])
    if device.type == "cpu" and not torch.version.cuda and Path("/dev/nvidiactl").exists():
        notes.append(
            "This machine has an NVIDIA GPU, but this build of torch has no CUDA. See pytorch.org/get-started."
        )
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
