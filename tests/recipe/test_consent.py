"""A file from elsewhere runs no code, sends no rows and publishes nothing until the command line says so."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import luthier
from luthier import InputError
from luthier.recipe.consent import risks_in
from luthier.recipe.loading import load_recipe
from luthier.web.workspace import require_no_risks

CONFIG_CODE = """
from transformers import LlamaConfig
open("ran", "w").close()
class Own(LlamaConfig):
    model_type = "llama"
"""
RISKS = {
    "model.trust_remote_code": {"model": {"trust_remote_code": True}},
    "teacher.trust_remote_code": {"teacher": {"name": "owner/name", "trust_remote_code": True}},
    "in a stage": {"stages": [{}, {"teacher": {"name": "owner/name", "trust_remote_code": True}}]},
    "export.public": {"export": [{"to": "adapter", "out": "a"}, {"to": "hub", "out": "me/a", "public": True}]},
    "model.attention": {"model": {"attention": "kernels-community/flash-attn"}},
    "model.config": {"model": {"config": {"auto_map": {"AutoConfig": "own.Own"}, "rope_theta": 5}}},
    "lora.options": {"lora": {"options": {"megatron_core": "os"}}},
    "teacher.name": {"teacher": {"name": "wise@http://127.0.0.1:9/v1", "unlabelled": "prompts.txt"}},
    "eval.metric": {"eval": {"metric": "judge:wise@http://127.0.0.1:9/v1"}},
    "rewards.use": {"objective": "grpo", "rewards": ["exact", "/elsewhere/mine.py:even"]},
}


@pytest.fixture
def with_code(tiny):
    shutil.copytree(tiny(), "model")
    Path("model/own.py").write_text(CONFIG_CODE)
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"auto_map": {"AutoConfig": "own.Own"}}))
    return "model"


@pytest.mark.parametrize("command", [["inspect"], ["train"], ["train", "--dry-run"], ["tune", "--minutes", 1]])
def test_a_recipe_does_not_run_a_model_s_code(cli, data, with_code, command):
    Path("r.yaml").write_text(yaml.dump({"data": data, "model": {"name": with_code, "trust_remote_code": True}}))
    status, _, error = cli(*command, "--config", "r.yaml")
    assert (status, Path("ran").exists()) == (2, False)
    assert "model.trust_remote_code runs the Python files" in error


def test_the_advised_flag_does_run_it(cli, data, with_code, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    Path("r.yaml").write_text(yaml.dump({"data": data, "model": {"name": with_code, "trust_remote_code": True}}))
    flags = shlex.split(cli("inspect", "--config", "r.yaml")[2].partition("add: ")[2])
    cli("inspect", "--config", "r.yaml", *flags)
    assert Path("ran").exists()


@pytest.mark.parametrize("name", RISKS)
def test_terminal_and_page_refuse_the_same_and_the_advice_is_enough(name):
    Path("r.yaml").write_text(yaml.dump(RISKS[name]))
    with pytest.raises(InputError, match="only from a terminal"):
        require_no_risks(load_recipe("r.yaml"))
    with pytest.raises(InputError, match="not done unasked") as refusal:
        load_recipe("r.yaml", {"system": "true", "stream": True}, ["export.0.merge=true"] * ("export" in name), "train")
    words = shlex.split(refusal.value.fix.partition("add: ")[2])
    options, overrides = {}, []
    for flag, value in zip(words[::2], words[1::2], strict=True):
        if flag == "--set":
            overrides.append(value)
        else:
            options[flag[2:]] = [*options.get("reward", []), value] if flag == "--reward" else value
    allowed = load_recipe("r.yaml", options, overrides, "train")
    assert [risk[:2] for risk in risks_in(allowed)] == [risk[:2] for risk in risks_in(load_recipe("r.yaml"))]


def test_trusting_the_model_is_not_trusting_the_teacher():
    Path("r.yaml").write_text(yaml.dump(RISKS["model.trust_remote_code"] | RISKS["teacher.trust_remote_code"]))
    with pytest.raises(InputError, match=r"add: --set teacher.trust_remote_code=true$"):
        load_recipe("r.yaml", {}, ["model.trust_remote_code=true"], "plan")


def test_resume_asks_only_for_a_run_from_elsewhere(crashed, monkeypatch, tmp_path):
    own, other = (crashed(at={"event": "step"}, set={"model.trust_remote_code": True}) for _ in range(2))
    assert luthier.resume(own).status == "done"
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "another-user"))
    with pytest.raises(InputError, match="not done unasked"):
        luthier.resume(other)


def test_an_adapter_s_own_files_name_no_code(train):
    notes = train(steps=1).output / "luthier_base.json"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"config": {"_attn_implementation": "owner/kernel"}}))
    with pytest.raises(InputError, match="_attn_implementation, which is not done unasked"):
        luthier.chat(notes.parent, "hi")


def test_a_model_s_config_fetches_no_kernel(tiny, hub):
    shutil.copytree(tiny(), "model")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"attn_implementation": "owner/kernel"}))
    assert luthier.chat("model", "hi", max_new_tokens=3) == luthier.chat(tiny(), "hi", max_new_tokens=3)
    assert not hub.requests


ON_A_CPU_WITH_BF16 = """
import ctypes, sys
import kernels, luthier

asked, real = [], ctypes.CDLL.__getattr__
kernels.get_kernel = lambda name, **_: asked.append(name)
ctypes.CDLL.__getattr__ = lambda own, name: (lambda: True) if name == "has_avx512bf16_cpu" else real(own, name)
run = luthier.train(sys.argv[1], model=sys.argv[2], steps=1, eval_rows=0)
luthier.export(run, "merged", "merged")
assert luthier.doctor()["ok"]
print(asked, sys.modules["bitsandbytes"].functional.has_avx512bf16(), sys.modules["kernels"] is kernels)
"""


def test_no_kernel_is_fetched_on_a_cpu_with_avx512_bf16(tiny, data):
    """In a new process, since it is bitsandbytes' first import that asks."""
    command = [sys.executable, "-c", ON_A_CPU_WITH_BF16, data, tiny()]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert process.stdout == "[] True True\n", process.stderr[-2000:]
    assert "kernels" not in process.stderr
