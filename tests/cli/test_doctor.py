import json

import pytest
import torch

import luthier
from luthier.training.doctor import Checks


def statuses(found):
    return {each["name"]: each["status"] for each in found["checks"]}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_path_that_applies_is_used_without_a_download(cli, hub, device, tmp_path):
    status, out, _ = cli("doctor", "--json")
    found = json.loads(out)
    assert (status, found["ok"], found["device"]) == (0, True, device)
    assert set(statuses(found).values()) == {"used", "not tried"}, out
    assert {statuses(found)[name] for name in ("Prefix sharing", "QLoRA", "Decoding engine")} == {"used"}
    assert all(each["detail"] for each in found["checks"] if each["status"] == "not tried")
    assert found["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert not hub.requests
    assert str(tmp_path.parent) not in out


def test_a_wrong_kernel_falls_back_and_a_broken_one_fails(cli, monkeypatch):
    def broken(*_):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr("luthier.kernels.layers.silu", torch.nn.functional.relu)
    monkeypatch.setattr(Checks, "_qlora", broken)
    status, out, _ = cli("doctor", "--set", "runtime.precision=fp32")
    lines = {line.split("  ")[0]: " ".join(line.split()) for line in out.splitlines()}
    assert lines["Fused layers"].startswith("Fused layers fell back its logits differ from the plain model's by")
    assert lines["QLoRA"] == "QLoRA failed RuntimeError: no kernel image is available"
    assert lines["LoRA"].startswith("LoRA used")
    assert (status, "bug report" in out) == (1, True)


def test_a_setting_that_it_would_ignore_is_refused():
    with pytest.raises(luthier.InputError, match=r"takes only runtime\.device"):
        luthier.doctor(set={"runtime.devices": 2})
