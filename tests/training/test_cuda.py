"""Whole runs on a GPU. They are skipped where there is none."""

import pytest
from helpers import assert_same_weights, losses
from training.test_resume import CASES, step

import luthier

pytestmark = pytest.mark.gpu
ON_CUDA = CASES | {
    "8-bit base": {"method": "qlora", "set": {"quantization.bits": 8}},
    "8-bit galore": {"method": "full", "set": {"optimizer": {"name": "galore_8bit", "galore": {"rank": 4}}}},
    "device map": {"set": {"runtime.device_map": "auto"}},
}


@pytest.mark.parametrize("case", ON_CUDA)
def test_runs_learn_and_resume_bit_for_bit(train, crashed, case):
    options = {"steps": 16, "save_every": 6, "lr": 3e-3, "eval_rows": 4, **ON_CUDA[case]}
    unbroken = train(**options)
    assert (unbroken.events("plan")[0]["device"], unbroken.events("notice")) == ("cuda", [])
    assert unbroken.result["after"]["loss"] < unbroken.result["before"]["loss"]
    assert_same_weights(luthier.resume(crashed(at=step(14), **options)).output, unbroken.output)


@pytest.mark.parametrize("top_k", [None, 32])
def test_distillation_equals_the_cpus(train, tiny, top_k):
    options = {"teacher": tiny(num_hidden_layers=3), "precision": "fp32", "method": "full"}
    cuda, cpu = (
        losses(train(**options, set={"teacher.cache_top_k": top_k, "runtime.device": each})) for each in ("cuda", "cpu")
    )
    assert cuda == pytest.approx(cpu, rel=2e-3)
