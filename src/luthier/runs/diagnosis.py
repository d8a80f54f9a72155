"""What `luthier doctor` finds, as `--json` prints it and in words."""

from typing import Literal, TypedDict

from luthier.display import counted, gigabytes


class CheckResult(TypedDict):
    name: str
    status: Literal["used", "fell back", "not tried", "failed"]
    detail: str


class Diagnosis(TypedDict):
    ok: bool
    """Whether nothing failed. A path that fell back costs only speed."""
    system: str
    versions: dict[str, str]
    device: str
    device_name: str
    gpus: int
    threads: int
    memory_limit_bytes: int
    precision: str
    matmul: str
    gflops: float
    checks: list[CheckResult]
    warnings: list[str]


def machine_lines(found: Diagnosis) -> list[tuple[str, str]]:
    count = counted(found["gpus"], "GPU") if found["device"] == "cuda" else counted(found["threads"], "thread")
    library = {"onednn": " through oneDNN", "luthier": " on Luthier's kernels"}.get(found["matmul"], "")
    device = f"{found['device']} ({found['device_name']}), {count}, {gigabytes(found['memory_limit_bytes'])} to use"
    return [
        ("System", found["system"]),
        ("Versions", ", ".join(f"{name} {version}" for name, version in found["versions"].items())),
        ("Device", device),
        ("Products", f"{found['precision']}{library}, {found['gflops']:,.0f} GFLOP/s"),
    ]


def conclusion(found: Diagnosis) -> str:
    if not found["ok"]:
        return "Something failed. Please paste all of this into a bug report."
    if any(each["status"] == "fell back" for each in found["checks"]):
        return "Luthier works here. What fell back costs speed and changes no result."
    return "Luthier works here, with every fast path that applies."
