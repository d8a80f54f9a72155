"""`luthier clean`."""

import json
from pathlib import Path

import pytest
from helpers import assert_same_weights

import luthier
from luthier.runs.checkpoints import list_checkpoints
from luthier.runs.run import locked
from luthier.storage import atomic_file, cache_folder, cache_lock, partial_path


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))


def steps_kept(run):
    return [each.step for each in list_checkpoints(run.path)]


def test_it_removes_only_when_asked_and_only_what_nothing_needs(train, crashed, cli, tmp_path):
    done, parent, live = (train(save_every=2, out=f"runs/{name}") for name in ("done", "parent", "live"))
    child = train(start_from=parent.path / "checkpoints/stage-1-step-2", out=tmp_path / "far" / "away" / "child")
    broken = crashed(at={"event": "step", "step": 3}, save_every=2)
    (paid := cache_folder("answers") / "paid").write_text("for")
    before = {path: path.stat().st_size for path in Path().rglob("*") if path.is_file()}
    with locked(live.path):
        status, printed, _ = cli("clean")
        assert (status, "clean --remove" in printed, "child was started from it" in printed) == (0, True, True)
        assert all(path.exists() for path in before)
        report = json.loads(cli("clean", "--remove", "--json")[1])
    assert list(map(steps_kept, (done, parent, live, broken))) == [[], [2], [4, 2], [2]]
    assert report["removable_bytes"] == sum(size for path, size in before.items() if not path.exists())
    assert (paid.exists(), Path("cache/examples").exists(), child.status) == (True, False, "done")
    assert_same_weights(luthier.resume(broken).output, done.output)


def test_the_cache_stays_while_a_command_uses_it(train):
    train()
    with cache_lock():
        (item,) = luthier.clean(remove=True)["items"]
    assert ("is using" in item["kept"], Path(item["path"]).exists()) == (True, True)


def test_a_run_of_the_first_edition_keeps_its_tokens_until_it_is_done(crashed):
    run = crashed(at={"event": "step"}, set={"defaults": 1})
    assert luthier.clean()["removable_bytes"] == 0
    luthier.resume(run)
    assert luthier.clean()["removable_bytes"] > 0


def test_what_killed_commands_left_is_removed_and_what_live_ones_write_is_not(train, monkeypatch, tmp_path):
    monkeypatch.setenv("LUTHIER_CACHE", str(tmp_path / "cache"))
    run = train(steps=1, save_every=1, out="runs/first")
    Path("out").mkdir()
    files = [partial_path(each) for each in (Path("labelled.csv"), Path("out/labelled.csv"), run.path / "result.json")]
    folders = [partial_path(each) for each in (run.path / "checkpoints/stage-1-step-9", tmp_path / "cache/teachers")]
    for folder in folders:
        folder.mkdir()
    for file in (*files, *(folder / "half" for folder in folders), Path(".partial-notes"), Path("a.csv.unfinished")):
        file.write_text("half")
    with atomic_file(Path("live.csv")) as live:
        listed = {Path(each["path"]) for each in luthier.clean(".", remove=True)["items"] if "Partial" in each["what"]}
        live.write_text("whole")
    assert listed == {each.resolve() for each in (*files, *folders)}
    assert [path.name for path in tmp_path.rglob(".partial-*")] == [".partial-notes"]
    assert (Path("live.csv").read_text(), Path("a.csv.unfinished").exists()) == ("whole", True)
