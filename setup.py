"""Compiles the CPU kernels, once for each instruction set of this kind of processor. All else is in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

AVX2 = ["-mavx2", "-mfma", "-mprfchw"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
X86 = {
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
    "avx512_bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
}
ARM = {
    "neon": [],
    "neon_dot": ["-march=armv8.2-a+dotprod"],
    "neon_bf16": ["-march=armv8.2-a+dotprod+bf16"],
}
INSTRUCTION_SETS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})
FOLDER = Path("src/luthier/kernels/cpu")

extensions = [
    Extension(
        f"luthier.kernels.cpu._{name}",
        [(FOLDER / "module.c").as_posix()],
        depends=sorted(path.as_posix() for path in FOLDER.glob("*.h")),
        define_macros=[("MODULE_NAME", f"_{name}")],
        extra_compile_args=["-std=gnu11", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", *flags],
        py_limited_api=True,
        optional=True,  # Without a compiler, Luthier still installs, and trains on torch's kernels.
    )
    for name, flags in INSTRUCTION_SETS.items()
]
setup(ext_modules=extensions, options={"bdist_wheel": {"py_limited_api": "cp311"}})
