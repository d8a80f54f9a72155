import gc
import os
from functools import cache
from itertools import count

# A thread that spins while it waits takes the core from the other test process. OpenMP reads this when it loads.
os.environ["OMP_WAIT_POLICY"] = "passive"

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this when it is imported, as it is by Transformers.
    os.environ["TRITON_INTERPRET"] = "1"

from helpers import pairs, topic_rows, write_jsonl
from hypothesis import HealthCheck, settings
from stand_in_hub import stand_in_hub
from tiny import make_encoder, make_model
from tiny_vision import make_seeing_model

import luthier
from luthier.cli.main import main

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Tiny models gain nothing from threads, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.fsync = lambda descriptor: None  # No test cuts the power, and a tiny run would wait for the disk sixty times.
os.environ["LUTHIER_EMBEDDINGS"] = "off"  # That baseline's encoder would be downloaded.


def pytest_collection_modifyitems(items):
    # At the end, the longest tests would keep one process busy while the other has nothing left.
    items.sort(key=lambda item: item.path.name != "test_browser.py")


def pytest_collection_finish():
    # Luthier collects garbage between stages, and going through the libraries' objects takes longer than a tiny run.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton would report its frozen objects as leaks.


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    if request.node.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    else:
        monkeypatch.setenv("LUTHIER_DEVICE", "cpu")


@pytest.fixture
def without_cpu_kernels(monkeypatch):
    """Llama-shaped models take the path that they have where the kernels cannot be had."""
    monkeypatch.setattr("luthier.kernels.llama.FAMILIES", ())


@pytest.fixture(params=["CPU kernels", "torch's kernels"])
def either_path(request):
    if request.param != "CPU kernels":
        request.getfixturevalue("without_cpu_kernels")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by architecture and config changes."""

    @cache
    def build(architecture="llama", **changes):
        return make_model(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return build


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """The folder of a tiny random vision-language model."""

    @cache
    def build(family="idefics3"):
        return make_seeing_model(tmp_path_factory.mktemp(family), family)

    return build


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny random encoder."""

    @cache
    def build(architecture="bert", **changes):
        return make_encoder(tmp_path_factory.mktemp(architecture), architecture, **changes)

    return build


@pytest.fixture(scope="session")
def encoder_run(encoder, tmp_path_factory):
    """A finished run of each task, which no test may change."""

    @cache
    def build(task="labels"):
        folder = tmp_path_factory.mktemp(task)
        rows = write_jsonl(folder / "rows.jsonl", topic_rows(240, task))
        return luthier.train(rows, model=encoder(), out=folder / task, lr=2e-3, epochs=6, eval_rows=60)

    return build


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "pairs.jsonl", pairs(40))


@pytest.fixture
def train(tiny, data):
    def run(source=data, **options):
        length = {} if "epochs" in options else {"steps": 4}
        return luthier.train(source, **{"model": tiny(), "batch_size": 4, "eval_rows": 0, **length} | options)

    return run


@pytest.fixture
def inspect(tiny):
    return lambda source, **options: luthier.inspect(
        source, **{"model": tiny(), "rows": 1000, "eval_rows": 0} | options
    )


@pytest.fixture
def trained(inspect):
    return lambda source, **options: [item["trained"] for item in inspect(source, **options)["preview"]]


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Returns its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "hub-cache") as server:
        yield server


class Crash(BaseException):
    """Like SIGKILL, it passes every handler that could tidy up the run's state."""


@pytest.fixture
def crashed(train, tmp_path):
    """Train until an event matches, and end there without saving."""
    numbers = count()

    def run(*source, at, **options):
        def crash(event):
            if at.items() <= event.items():
                raise Crash

        out = tmp_path / f"crashed-{next(numbers)}"
        with pytest.raises(Crash):
            train(*source, out=out, on_event=crash, **options)
        return luthier.Run(out)

    return run
