import os
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from benchmark_sides import fails, signs, waits_for
from helpers import shared

from benchmarks import peers, turns
from benchmarks.quality_tasks import FOLDS, READERS, split_of
from benchmarks.workloads import chat_row, write_rows
from luthier.hardware.devices import DTYPES

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def quick_turns(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(HERE), str(HERE.parent)]))
    monkeypatch.setattr(turns, "TURN_SECONDS", 0.05)


@pytest.mark.parametrize(("moment", "seconds"), [(9, 0), (10.5, 0.5), (12, 1), (14, 2), (99, 3)])
def test_only_a_sides_own_turns_count(moment, seconds):
    assert turns.own_seconds([(10, 11), (13, 15)], moment) == seconds


def test_a_side_that_ends_early_runs_again_until_all_have_ended(tmp_path):
    book, before = str(tmp_path / "book"), psutil.Process().children()
    results = turns.measure_in_turns(
        {"slow": partial(waits_for, book=book, signatures=2), "fast": partial(signs, book=book)}
    )
    assert results["slow"]["seen"] >= 2
    assert results["fast"]["peak_bytes"] > 0
    assert set(psutil.Process().children()) <= set(before)


def test_a_side_that_fails_is_reported_and_leaves_no_other_paused(tmp_path):
    before = psutil.Process().children()
    with pytest.raises(RuntimeError, match=r"(?s)fails failed.*no such peer"):
        turns.measure_in_turns(
            {"a": partial(waits_for, book=str(tmp_path / "none"), signatures=1), "b": partial(fails)}
        )
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_plain_peer_computes_in_the_precision_that_luthier_does(tiny, tmp_path, precision):
    data, seen = write_rows([chat_row("what is the sea", "blue")] * 2, tmp_path / "rows.jsonl"), set()

    def note(module, _, outputs):
        if isinstance(module, torch.nn.Linear):
            seen.add(outputs.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        peers.peft_steps(str(data), tiny(), "lora", 2, 1, precision, 2)
    assert seen == {DTYPES[precision]}


@pytest.mark.parametrize("task", READERS)
def test_the_folds_share_out_the_training_rows_and_nothing_else(task):
    def in_order(rows):
        return sorted(map(str, rows))

    whole, folds = split_of(task, shared("data")), [split_of(task, shared("data"), fold) for fold in range(FOLDS)]
    assert in_order(row for fold in folds for row in fold.scored) == in_order(whole.trained)
    assert all(in_order(fold.trained + fold.scored) == in_order(whole.trained) for fold in folds)
    small = split_of(f"{task}-300", shared("data"))
    assert (len(small.trained), small.scored) == (300, whole.scored)
