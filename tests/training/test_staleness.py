"""No result goes stale in silence when files change under a run or a cache."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import assert_same_weights, losses, notices, pairs, write_jsonl
from tiny import make_model

import luthier
from luthier import InputError, RunError
from luthier.data.corpus import parsing
from luthier.model import probe, root
from luthier.model.root import Model


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def flip_a_byte(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_keeps_its_held_out_rows(train, data, stream):
    run = train(eval_rows=8, stream=stream)
    write_jsonl(data, pairs(90)[::-1])
    assert luthier.evaluate(run)["loss"] == pytest.approx(run.result["after"]["loss"], rel=1e-5)
    Path(data).unlink()
    assert luthier.evaluate(run)["examples"] == 8


def test_a_run_that_kept_no_rows_refuses_changed_data(train, data):
    run = train(eval_rows=8)
    run.held_out_path.unlink()
    assert luthier.evaluate(run)["loss"] == pytest.approx(run.result["after"]["loss"], rel=1e-5)
    write_jsonl(data, pairs(41))
    with pytest.raises(InputError, match=r"has changed since the run began\. A new hold-out would have trained rows"):
        luthier.evaluate(run)


def test_a_replaced_base_model_is_refused(train):
    base = make_model("base")
    run, full = train(model=base, eval_rows=4), train(model=base, eval_rows=4, method="full")
    shutil.copytree(run.output, "adapter")
    make_model("base", seed=1)
    for use in (
        lambda: luthier.evaluate(run),
        lambda: luthier.export(run, "merged", "merged"),
        lambda: luthier.chat("adapter", "hi"),
        lambda: train(model=None, start_from=run),
        lambda: luthier.evaluate(full),
    ):
        with pytest.raises(InputError, match="its base model, base, has changed"):
            use()
    assert luthier.evaluate(full, base=False)["examples"] == 4
    assert luthier.export("base", "merged", "merged", set={"model.start_from": "adapter"})["logit_difference"] < 1e-3


def test_a_file_that_is_edited_during_preparation_poisons_no_cache(inspect, data, monkeypatch):
    monkeypatch.setattr(parsing, "BATCH_ROWS", 10)
    original = Path(data).read_text()

    def edit(event):
        if event["name"].startswith("Preparing"):
            Path(data).write_text(original.replace("red", "sky"))

    with pytest.raises(InputError, match="has changed while it was being read"):
        inspect(data, on_event=edit)
    assert not list(Path("cache/examples").iterdir())


def test_a_streamed_file_that_is_edited_stops_the_run_and_loses_no_step(train, data):
    original = Path(data).read_text()

    def edit(event):
        if event["event"] == "step" and event["step"] == 2:
            Path(data).write_text(original.replace("red", "sky"))

    with pytest.raises(InputError, match="has changed while it was being read"):
        train(stream=True, steps=14, out="run", on_event=edit)
    Path(data).write_text(original)
    run = luthier.resume("run")
    assert run.events("resume")[0]["step"] == 10
    assert_same_weights(run.output, train(stream=True, steps=14).output)


@pytest.mark.parametrize("name", ["tokens", "weights", "index", "used", "about.json", "checksum"])
def test_a_changed_token_cache_is_rebuilt(inspect, data, cache, name):
    first = inspect(data)
    (path,) = cache.glob(f"examples/*/{name}")
    flip_a_byte(path, 20)
    second = inspect(data)
    assert second["preview"] == first["preview"]
    assert "damaged" in second["warnings"][0]


def test_a_token_cache_that_changes_during_a_run_is_not_trained_on(train, cache):
    def damage(event):
        if event["event"] == "step":
            (path,) = cache.glob("examples/*/tokens")
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))

    with pytest.raises(RunError, match="damaged while in use"):
        train(out="run", on_event=damage)
    assert_same_weights(luthier.resume("run").output, train().output)


@pytest.mark.parametrize(("suffix", "has_checksum"), [("npy", True), ("index", True), ("npy", False)])
def test_a_changed_teacher_cache_is_rebuilt(train, tiny, cache, suffix, has_checksum):
    options = {"teacher": tiny(seed=1), "set": {"teacher.cache_top_k": 4}}
    first = train(**options)
    (path,) = cache.glob(f"teachers/*/*.{suffix}")
    if has_checksum:
        flip_a_byte(path, -18)
    else:
        path.with_suffix(".checksum").unlink()
        path.write_bytes(path.read_bytes()[:-50] + bytes(50))
    second = train(**options)
    assert (losses(second), "damaged" in notices(second)) == (losses(first), True)


def test_runs_in_two_threads_each_equal_their_run_alone(train):
    def run(seed):
        return train(seed=seed, steps=8, set={"lora.dropout": 0.5})

    with ThreadPoolExecutor(2) as threads:
        together = list(threads.map(run, (1, 2)))
    for seed, each in zip((1, 2), together, strict=True):
        assert_same_weights(each.output, run(seed).output)


def test_a_probe_that_runs_out_of_memory_is_not_remembered(train, monkeypatch, cache):
    forward = Model.forward

    def without_memory(model, *arguments):
        if model.paths.tree:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return forward(model, *arguments)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Out of memory"):
        patch.setattr(Model, "forward", without_memory)
        train()
    assert not list(cache.glob("probes/*"))
    assert "is off" not in notices(train())


def test_the_probe_s_cache_follows_the_code_and_the_libraries(train, monkeypatch, cache):
    train(steps=1)
    train(steps=1)
    assert len(list(cache.glob("probes/*"))) == 1
    monkeypatch.setattr(probe.transformers, "__version__", "9")
    train(steps=1)
    assert len(list(cache.glob("probes/*"))) == 2
    monkeypatch.setattr(probe.peft, "__version__", "9")
    train(steps=1)
    assert len(list(cache.glob("probes/*"))) == 3
    monkeypatch.setattr(probe, "code_digest", lambda *_: "edited")
    train(steps=1)
    assert len(list(cache.glob("probes/*"))) == 4


def test_the_probe_notices_a_mistake_in_the_loss_code(train, monkeypatch):
    score = root.score
    monkeypatch.setattr(root, "score", lambda *given: score(*given[:-1], given[-1] and 2 * given[-1]))
    with pytest.raises(RunError, match="its gradients differ from the plain model's by 100"):
        train()


def test_the_preview_shows_no_held_out_row_as_trained(inspect, cli, tiny, data):
    stored, streamed = (
        [item["text"] for item in inspect(data, stream=stream, eval_rows=5)["preview"] if item["held_out"]]
        for stream in (False, True)
    )
    assert (len(stored), streamed) == (5, stored)
    assert cli("inspect", data, "--model", tiny(), "--eval-rows", 5, "--rows", 40)[1].count(", held out, ") == 5


def test_a_moved_run_s_checkpoints_find_the_stage_that_they_stand_on(train):
    run = train(out="first", save_every=2, eval_rows=4, set={"stages": [{"method": "full"}, {}]})
    expected = luthier.evaluate(run.path / "checkpoints/stage-2-step-2")["loss"]
    shutil.move("first", "elsewhere")
    train(out="first", seed=1, set={"stages": [{"method": "full"}, {}]})  # Its old place is taken.
    assert luthier.evaluate("elsewhere/checkpoints/stage-2-step-2")["loss"] == expected
    assert train(model=None, start_from="elsewhere/checkpoints/stage-2-step-2").status == "done"


@pytest.mark.parametrize("method", ["lora", "full"])
def test_runs_that_continue_from_a_moved_run_go_on(train, crashed, method):
    train(out="runs/parent", method=method, eval_rows=4)
    options = {"model": None, "start_from": "runs/parent", "eval_rows": 4, "save_every": 2}
    finished, unfinished = train(out="runs/child", **options), crashed(at={"event": "step", "step": 3}, **options)
    Path("archive").mkdir()
    shutil.move("runs/parent", "archive/renamed")
    assert luthier.evaluate(finished)["loss"] == pytest.approx(finished.result["after"]["loss"], rel=1e-5)
    assert_same_weights(luthier.resume(unfinished).output, finished.output)
    assert losses(luthier.train(config=finished.path / "recipe.yaml")) == losses(finished)


def test_exports_of_a_moved_project_name_its_new_place(train):
    Path("project").mkdir()
    data = write_jsonl("project/rows.jsonl", [{"prompt": f"Say {n}", "answer": str(n)} for n in range(12)])
    expected = losses(train(data, model=make_model("project/base"), out="project/run"))
    shutil.move("project", "moved")
    luthier.export("moved/run", "adapter", "adapter")
    luthier.export("moved/run", "recipe", "recipe.json")
    stored = json.loads(Path("adapter/adapter_config.json").read_text())
    assert stored["base_model_name_or_path"] == str(Path("moved/base").absolute())
    assert losses(luthier.train(config="recipe.json")) == expected


def test_a_base_that_is_gone_is_named(train):
    run = train(model=make_model("base"))
    shutil.rmtree("base")
    with pytest.raises(InputError, match="its base model, base, is not there any more"):
        luthier.chat(run, "hi")
