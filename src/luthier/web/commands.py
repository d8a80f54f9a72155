"""Luthier's commands in processes of their own, which give their memory back when they end."""

import json
import subprocess
import sys
from typing import Any

from luthier.errors import InputError, RunError


def run_command(*arguments: str) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "luthier", *arguments, "--json"]
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if process.returncode:
        printed = process.stderr.strip().rpartition("\n")[2] if process.returncode > 0 else ""
        raise (InputError if process.returncode == 2 else RunError)(printed or "It was killed, perhaps for its memory.")
    return dict(json.loads(process.stdout))
