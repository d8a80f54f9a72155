"""Folders, globs and Hub data sets."""

import io
import json
from pathlib import Path

import datasets
import fsspec
import pytest
import torch
from helpers import assert_same_weights

import luthier
from luthier import InputError

CARD = """---
configs:
- config_name: plays
  data_files:
  - {split: train, path: "a/first-*"}
  - {split: test, path: "a/held*"}
- config_name: maths
  data_files: b/*.jsonl
---
# A corpus
"""


def rows(*answers):
    return "".join(json.dumps({"prompt": "p", "answer": answer}) + "\n" for answer in answers).encode()


REPOSITORY = {
    "README.md": CARD.encode(),
    "a/first-10.jsonl": rows("c"),
    "a/first-2.jsonl": rows("a", "b"),
    "a/held.jsonl": rows("h"),
    "b/all.jsonl": rows("m"),
}


def write_folder(name, files):
    for path, content in files.items():
        Path(name, path).parent.mkdir(parents=True, exist_ok=True)
        Path(name, path).write_bytes(content)
    return name


@pytest.fixture
def answers(trained):
    return lambda *arguments, **options: "".join(text[0] for text in trained(*arguments, **options))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("place", ["folder", "hub"])
def test_subsets_and_splits(answers, hub, place, stream):
    hub.repositories["team/corpus"] = REPOSITORY
    name = "team/corpus" if place == "hub" else write_folder("corpus", REPOSITORY)
    assert answers(name, subset="plays", stream=stream) == "abc"
    assert answers(name, subset="plays", split="test", stream=stream) == "h"
    assert answers(name, subset="maths", stream=stream) == "m"
    with pytest.raises(InputError, match="Pick one with --subset: plays, maths"):
        answers(name, stream=stream)
    assert Path("hub-cache/datasets--team--corpus/snapshots").exists() == (place == "hub")
    assert bool(list(Path("hub-cache").rglob("*.jsonl"))) == (place == "hub" and not stream)


def test_files_in_a_hub_repository(inspect, hub):
    saved = io.BytesIO()
    torch.save([{"input_ids": [1, 2], "labels": [0]}], saved)
    hub.repositories["team/audio"] = {"final/a_rvq_pairs.pt": saved.getvalue(), "final/other.pt": b"", "x.csv": b""}
    for name in ("team/audio/final/*_rvq_pairs.pt", "hf://datasets/team/audio/final/*_rvq_pairs.pt"):
        assert [item["tokens"] for item in inspect(name)["preview"]] == [[1, 2, 0]]
    with pytest.raises(InputError, match="team/nothing: is no file here, and could not be read as a Hub data set"):
        inspect("team/nothing")


def test_a_run_on_hub_data_resumes_without_the_hub(train, crashed, hub, data):
    hub.repositories["team/colours"] = {"train.jsonl": Path(data).read_bytes()}
    run = crashed("team/colours", at={"event": "step", "step": 3}, save_every=2)
    hub.repositories.clear()
    hub.requests.clear()
    assert_same_weights(luthier.resume(run).output, train().output)
    assert not hub.requests


def test_a_folders_test_files_are_not_trained(answers, inspect):
    files = {"train.jsonl": rows("a"), "test.jsonl": rows("t"), "README.md": b"# Hi", ".hidden.jsonl": rows("x")}
    assert answers(write_folder("set", files)) == "a"
    assert inspect("set", eval_data="set", eval_rows=None)["held_out"] == 1
    assert answers("set/t*.jsonl") == "ta"


def test_subsets_without_a_card_are_folders(answers):
    write_folder("set", {"plays/train.jsonl": rows("p"), "maths/train-00000-of-00001.jsonl": rows("m")})
    assert (answers("set", subset="plays"), answers("set", subset="maths", split="train")) == ("p", "m")


def test_a_folder_of_notes_says_what_it_leaves_out(inspect):
    plan = inspect(write_folder("notes", {"a.md": b"one", "deep/b.txt": b"two", "c.pdf": b""}))
    assert [item["text"] for item in plan["preview"]] == ["one<|im_end|>", "two<|im_end|>"]
    assert "c.pdf" in plan["warnings"][0]


def test_save_to_disk_folders(answers):
    first, second = (datasets.Dataset.from_dict({"prompt": ["p"] * 3, "answer": list(text)}) for text in ("abc", "xyz"))
    first.save_to_disk("one", num_shards=2)
    datasets.load_from_disk("one").map(lambda row: {"answer": "?"})  # This leaves a cache file in the folder.
    datasets.DatasetDict(train=first, test=second).save_to_disk("both")
    assert (answers("one"), answers("both"), answers("both", split="test")) == ("abc", "abc", "xyz")


@pytest.mark.parametrize("stream", [False, True])
def test_sources_are_joined_in_order_up_to_the_limit(answers, stream):
    write_folder(".", {"b.jsonl": rows("a", "b"), "a.csv": b"q,a\np,c\np,d\n"})
    assert answers(["b.jsonl", "a.csv"], stream=stream) == "abcd"
    assert answers(["b.jsonl", "a.csv"], limit=3, stream=stream) == "abc"


@pytest.mark.parametrize("pattern", ["[!t]*", "[^t]*", "[a-c]?.jsonl", "**/t*", "*"])
def test_a_glob_means_what_it_does_to_fsspec(answers, pattern):
    names = ["a1.jsonl", "^.jsonl", "t.jsonl", "sub/t2.jsonl"]
    write_folder("set", {name: rows(str(number)) for number, name in enumerate(names)})
    matched = [
        Path(path).relative_to(Path("set").absolute()).as_posix()
        for path in fsspec.filesystem("file").glob(f"set/{pattern}")
    ]
    expected = [str(number) for number, name in enumerate(names) if {name, name.split("/")[0]} & set(matched)]
    assert sorted(answers(None, set={"data.sources": {"path": "set", "files": pattern}})) == expected


@pytest.mark.parametrize(
    "names",
    [
        ["train/a.jsonl", "test/train_like.jsonl"],
        ["my_train/test_set.jsonl", "dev/training.jsonl", "testing/b.jsonl"],
        ["a_train.jsonl", "contest.train.jsonl", "x-test-1.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"],
        ["train/b.jsonl", "test/train-00000-of-00001.jsonl"],
    ],
)
def test_splits_are_those_of_datasets(answers, names):
    write_folder("set", {name: rows(str(number)) for number, name in enumerate(names)})
    for split, theirs in datasets.load_dataset("set", cache_dir="cache").items():
        assert answers("set", split=split) == "".join(theirs["answer"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("split", ["train[:20%]", "train[25%:]", "train[2:5]", "train[-2:]", "train[:-45%]"])
def test_slices_are_those_of_datasets(answers, split, stream):
    write_folder("set", {"train-1.jsonl": rows(*"abc"), "train-2.jsonl": rows(*"defghij"), "test.jsonl": rows("t")})
    expected = "".join(datasets.load_dataset("set", split=split, cache_dir="cache")["answer"])
    assert answers("set", split=split, stream=stream) == expected
    assert answers("set/train*", split=split, stream=stream) == expected


def test_brackets_in_a_folder_s_name_are_part_of_it(answers, monkeypatch):
    write_folder("set [1]", {"a.jsonl": rows("a"), "b.jsonl": rows("b")})
    assert answers("set [1]") == answers("set [1]/*.jsonl") == "ab"
    monkeypatch.chdir("set [1]")
    Path("recipe.yaml").write_text("data: '*.jsonl'")
    assert answers("*.jsonl") == answers(None, config="recipe.yaml") == "ab"


def test_a_gated_data_set_says_so(inspect, hub):
    hub.repositories["team/gated"], hub.gated = {"train.jsonl": rows("a")}, True
    for stream in (False, True):
        with pytest.raises(InputError, match=r"is a gated data set\. Ask for access"):
            inspect("team/gated", stream=stream)
