"""A release's files, as they would be had it written them in a test's own folder."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from freeze import ORIGIN

import luthier

ROUNDING = 2e-4
"""Another processor rounds otherwise, and Adam magnifies that. A step moves a weight by about 0.01."""


def lay_out(release, folder, monkeypatch):
    """Returns a function that opens a run by its name."""
    shutil.copytree(release, folder, dirs_exist_ok=True)
    for path in [*folder.rglob("*.json*"), *folder.rglob("*.yaml")]:
        path.write_bytes(path.read_bytes().replace(bytes(ORIGIN), bytes(folder)))
    for path in folder.rglob("checkpoint.json"):
        manifest, config = json.loads(path.read_text()), path.with_name("adapter_config.json")
        if not config.exists():  # Only an adapter names another folder.
            continue
        manifest["files"][config.name] = hashlib.sha256(config.read_bytes()).hexdigest()[:32]
        path.write_text(json.dumps(manifest))
    monkeypatch.setenv("LUTHIER_CACHE", str(folder / "cache"))
    return lambda name: luthier.Run.open(f"runs/{name}")


def backdate(name):
    """Git keeps no times, and the file was last written before the release's runs began."""
    os.utime(name, (1e9, 1e9))


def assert_scores_as_released(release, name):
    then, now = json.loads(Path(release, "scores.json").read_text())[name], luthier.evaluate(f"runs/{name}")
    assert (now["examples"], now["loss"]) == (then["examples"], pytest.approx(then["loss"], rel=1e-3))
    assert now["base"]["loss"] == pytest.approx(then["base"]["loss"], rel=1e-3)
    return then, now
