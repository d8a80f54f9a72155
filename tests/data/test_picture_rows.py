"""Pictures as people have them."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from helpers import write_jsonl
from PIL import Image
from tiny_vision import as_bytes, as_url, coloured_folder, picture, saved

import luthier
from luthier import InputError
from luthier.data.pictures import read_picture

PICTURES = [picture(number) for number in range(4)]
NAMES = [f"photos/{number}.png" for number in range(4)]
ANSWERS, QUESTION = ["red", "blue", "red", "green"], "what is the sky"


@pytest.fixture
def read(seeing):
    for image, name in zip(PICTURES, NAMES, strict=True):
        saved(image, f"data/{name}")
    return lambda source, **options: luthier.inspect(
        source, **{"model": seeing(), "rows": 99, "eval_rows": 0} | options
    )


def seen(plan):
    """Each example's tokens, and its pictures."""
    return [(each["tokens"], [x["thumbnail"] for x in each.get("pictures", ())]) for each in plan["preview"]]


def table(path, header, rows, **options):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([header, *rows])
    return path


def conversation(question, answer, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, each, strict=True)) for each in zip(roles, (question, answer), strict=True)]


def with_part(part, answer):
    return {"messages": conversation([part, {"type": "text", "text": QUESTION}], answer)}


LAYOUTS = {
    "TRL": lambda name, image, answer: with_part({"type": "image"}, answer) | {"images": [name]},
    "TRL without parts": lambda name, image, answer: {"messages": conversation(QUESTION, answer), "image": name},
    "TRL's prompts": lambda name, image, answer: {"prompt": QUESTION, "completion": answer, "images": [name]},
    "LLaMA-Factory": lambda name, image, answer: {
        "messages": conversation(f"<image>{QUESTION}", answer),
        "images": [name],
    },
    "its Alpaca": lambda name, image, answer: {"instruction": f"<image>{QUESTION}", "output": answer, "images": [name]},
    "LLaVA": lambda name, image, answer: {
        "id": name,
        "image": name,
        "conversations": conversation(f"<image>{QUESTION}", answer, ("from", "value"), ("human", "gpt")),
    },
    "Axolotl": lambda name, image, answer: with_part({"type": "image", "path": name}, answer),
    "its base64": lambda name, image, answer: with_part({"type": "image", "base64": as_url(image)[22:]}, answer),
    "OpenAI": lambda name, image, answer: with_part({"type": "image_url", "image_url": {"url": as_url(image)}}, answer),
    "a table": lambda name, image, answer: {"Photo": name.replace("/", "\\"), "Question": QUESTION, "Answer": answer},
}


def rows_as(layout):
    return list(map(LAYOUTS[layout], NAMES, PICTURES, ANSWERS))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_examples(read, layout):
    plan = read(write_jsonl("data/rows.jsonl", rows_as(layout)))
    assert seen(plan) == seen(read(write_jsonl("data/plain.jsonl", rows_as("TRL"))))
    assert len({thumbnails[0] for _, thumbnails in seen(plan)}) == 4
    assert [each["trained"] for each in plan["preview"]] == [f"{answer}<|im_end|>" for answer in ANSWERS]
    assert plan["preview"][0]["text"].count("[picture ") == 1 and plan["warnings"] == []


def test_parquet_bytes_and_images_from_python(read):
    expected = seen(read(write_jsonl("data/plain.jsonl", rows_as("TRL"))))
    rows = [{"image": image, "question": QUESTION, "answer": x} for image, x in zip(PICTURES, ANSWERS, strict=True)]
    assert seen(read(rows)) == expected
    for name, as_cell in {"plain": as_bytes, "hub": lambda x: {"bytes": as_bytes(x), "path": "gone.png"}}.items():
        stored = pyarrow.Table.from_pylist([row | {"image": as_cell(row["image"])} for row in rows])
        pyarrow.parquet.write_table(stored, f"{name}.parquet")
        assert seen(read(f"{name}.parquet")) == expected


def test_folders_zips_and_tables_of_pictures_alone(read):
    order = sorted(range(4), key=ANSWERS.__getitem__)
    for at in order:
        saved(PICTURES[at], f"sorted/Train/{ANSWERS[at]}/{at}.PNG")
        Path(saved(PICTURES[at], f"captioned/{order.index(at)}.png")).with_suffix(".txt").write_text(f"{ANSWERS[at]}\n")
    saved(picture(9), "sorted/test/red/9.png")
    saved(picture(9), "sorted/__MACOSX/Train/red/._0.png")
    shutil.make_archive("wrapped", "zip", ".", "sorted")
    cells = [(NAMES[at], ANSWERS[at]) for at in order]
    expected = seen(read(table("data/metadata.csv", ["file_name", "label"], cells)))
    assert len(expected) == 4
    for source in ("sorted", "wrapped.zip", "captioned", "data"):
        assert seen(read(source)) == expected, source
    assert seen(read(table("data/b.tsv", ["Path", "Kind"], cells, delimiter="\t"))) == expected
    assert seen(read("data/metadata.csv", prompt="file_name")) == expected
    assert read("wrapped.zip", split="test")["rows"] == 1


def test_a_label_called_train_is_no_split(read):
    for number, label in enumerate(("train", "bus")):
        saved(PICTURES[number], f"vehicles/{label}/a.png")
    assert [each["trained"] for each in read("vehicles")["preview"]] == ["bus<|im_end|>", "train<|im_end|>"]


def test_what_lies_beside_label_folders_changes_no_label(read):
    def labels(source="intel", **options):
        return sorted({each["trained"].partition("<")[0] for each in read(source, **options)["preview"]})

    for number in range(12):
        saved(
            picture(number), f"intel/seg_train/seg_train/{'sea' if number % 2 else 'sky'}/{number}.jfif", format="png"
        )
    for stray in ("intel/cover.png", "intel/seg_pred/1.png", "intel/seg_test/seg_test/sea/1.png", "far/red/1.png"):
        saved(picture(20), stray)
    Path("intel/seg_train/seg_train/sea/1.txt").write_text("blurred")
    Path("intel/seg_train/seg_train/sea/2.heic").write_bytes(b"")
    Path("intel/seg_train/seg_train/red").symlink_to(Path("far/red").absolute())
    Path("intel/again").symlink_to(Path("intel").absolute())
    assert labels() == ["red", "sea", "sky"] and "2.heic" in str(read("intel")["warnings"])
    table("intel/guesses.csv", ["image", "prediction"], [["cover.png", "sky"]])
    with pytest.raises(InputError, match=r"both a folder of pictures.*the table guesses.csv"):
        labels()
    with zipfile.ZipFile("windows.zip", "w") as archive:
        for at, name in enumerate(("s\u00fcd", "nord")):
            archive.writestr(f"{name}\\a.png", as_bytes(PICTURES[at]))
    assert labels("windows.zip") == ["nord", "s\u00fcd"]


def test_rows_may_have_several_pictures_or_none(read):
    rows = [
        {"messages": conversation("what is the sea", "blue"), "images": []},
        {"messages": conversation("is <image> the <image>", "no"), "images": NAMES[:2]},
    ]
    first, second = read(write_jsonl("data/rows.jsonl", rows))["preview"]
    assert "pictures" not in first
    assert f"is [picture {NAMES[0]}] the [picture {NAMES[1]}]" in second["text"]


def huge(path):
    Image.new("1", (9000, 9000)).save(path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_text("<html>"), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:300]), "cannot be read"),
        (huge, "has more than 64,000,000 pixels"),
    ],
)
def test_a_bad_picture_is_a_bad_row_also_after_it_was_cached(read, spoil, cause):
    data = write_jsonl("data/rows.jsonl", rows_as("LLaVA"))
    assert read(data)["examples"] == 4
    spoil(Path("data", NAMES[2]))
    with pytest.raises(InputError, match=f"rows.jsonl, line 3: the picture photos/2.png {cause}"):
        read(data)
    assert read(data, bad_rows="skip")["dropped"] == {"bad row": 1}
    saved(PICTURES[2], f"data/{NAMES[2]}")
    assert read(data, bad_rows="skip")["examples"] == 4


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (with_part({"type": "image_url", "image_url": "https://example.invalid/a.png"}, "red"), "is not fetched"),
        ({"messages": conversation("<image><image>", "red"), "images": NAMES[:1]}, "1 picture, and 2 places"),
        (with_part({"type": "image"}, "red"), "has a place for a picture, and no picture"),
        ({"messages": conversation("a", [{"type": "image", "path": NAMES[0]}])}, "has a picture in an answer"),
    ],
)
def test_rows_that_cannot_be_right_are_named(read, row, cause):
    with pytest.raises(InputError, match=f"line 5: .*{cause}"):
        read(write_jsonl("data/rows.jsonl", [*rows_as("TRL"), row]))


def test_a_model_of_text_is_not_trained_on_the_names_of_pictures(read, tiny):
    data = write_jsonl("data/rows.jsonl", rows_as("a table"))
    for options in ({}, {"prompt": "Photo"}):
        with pytest.raises(InputError, match="has pictures, and the model reads only text"):
            read(data, model=tiny(), **options)
    assert read(data, model=tiny(), prompt="Question")["examples"] == 4
    notes = [{"text": f"what is {n}", "thumbnail": f"gone/{n}.jpg", "label": "red"} for n in range(4)]
    assert read(write_jsonl("notes.jsonl", notes), model=tiny())["prompt_columns"] == ["text"]


def test_with_no_model_named_pictures_get_the_default_that_sees(read, seeing, monkeypatch):
    monkeypatch.setattr("luthier.training.picture_plan.DEFAULT_PICTURE_MODEL", seeing())
    assert luthier.inspect(coloured_folder("colours", 3))["model"] == seeing()


def test_pictures_are_upright_on_white_and_in_eight_bits():
    turned = Image.Exif()
    turned[0x0112] = 6
    source = Path(saved(PICTURES[0].transpose(Image.Transpose.ROTATE_90), "turned.png", exif=turned))
    assert read_picture(source, "a").key == read_picture(PICTURES[0], "b").key
    clear = read_picture(as_bytes(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), "c")
    deep = read_picture(as_bytes(Image.fromarray(np.full((4, 4), 128 * 257, np.uint16))), "d")
    assert [each.open().getpixel((0, 0)) for each in (clear, deep)] == [(255, 255, 255), (128, 128, 128)]
    for scan in (np.full((4, 4), 2056, np.uint16), np.full((4, 4), 0.502, np.float32)):
        assert read_picture(Image.fromarray(scan), "e").key == deep.key


def test_the_length_limit_never_cuts_a_picture(read):
    turns = [*conversation("<image>", "red"), *conversation("<image>", "blue")]
    data = write_jsonl("data/rows.jsonl", [{"messages": turns, "images": NAMES[:2]}])
    (whole,) = read(data)["preview"]
    token = max(set(whole["tokens"]), key=whole["tokens"].count)
    second = len(whole["tokens"]) - 1 - whole["tokens"][::-1].index(token)
    (cut,) = read(data, max_length=second)["preview"]
    assert cut["tokens"].count(token) == whole["tokens"].count(token) // 2
    with pytest.raises(InputError, match=r"the prompt alone fills --max-length 8 .*line 1"):
        read(data, max_length=8)


def test_equal_pictures_stay_on_one_side(read):
    names = [saved(picture(number // 2), f"many/{number}.png", compress_level=number % 2) for number in range(120)]
    rows = [{"images": [name], "question": f"what is {n}", "answer": "red"} for n, name in enumerate(names)]
    rows += [{"images": names[n : n + 3 : 2], "question": "and", "answer": "no"} for n in range(0, 60, 4)]
    sides = {}
    for example in read(write_jsonl("rows.jsonl", rows), eval_rows=30, rows=999)["preview"]:
        for shown in example["pictures"]:
            sides.setdefault(shown["thumbnail"], set()).add(example["held_out"])
    assert sorted(map(tuple, sides.values())).count((True,)) >= 10
    assert all(len(each) == 1 for each in sides.values())


@pytest.mark.parametrize(
    ("edge", "options", "size"),
    [(20, {}, 32), (75, {}, 64), (300, {}, 64), (300, {"minutes": 60}, 128), (300, {"minutes": 1e-9}, 32)],
)
def test_the_size_follows_the_pictures_and_the_minutes(read, edge, options, size):
    for label in ("red", "blue"):
        saved(Image.new("RGB", (edge, 20), label), f"long/{label}/a.png")
    assert read("long", **options)["pictures"]["size"] == size


def test_answers_with_coordinates_get_a_word(read):
    rows = [{"image": name, "answer": json.dumps({"bbox_2d": [1, 2, 30, 40 + n]})} for n, name in enumerate(NAMES)]
    assert any("coordinates" in each for each in read(write_jsonl("data/rows.jsonl", rows))["warnings"])


def test_a_zip_that_is_damaged_or_a_bomb_is_refused(read):
    Path("broken.zip").write_bytes(b"PK\3\4")
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/b.png", bytes(120_000_000))
    for name, cause in (("broken.zip", "cannot be unpacked"), ("bomb.zip", "far more than its own size")):
        with pytest.raises(InputError, match=cause):
            read(name)


def test_the_web_page_shows_no_picture_from_outside_its_workspace(read, monkeypatch, tmp_path):
    for name in ("space/a.png", "space/.hidden/b.png", "private.png", "zipped/red/c.png", "zipped/blue/d.png"):
        saved(picture(len(name)), name)
    Path("space/link.png").symlink_to(tmp_path / "private.png")
    shutil.make_archive("space/zipped", "zip", "zipped")
    monkeypatch.setenv("LUTHIER_WORKSPACE", str((tmp_path / "space").resolve()))
    monkeypatch.chdir("space")
    assert read("zipped.zip")["rows"] == 2
    assert read(table("own.csv", ["image", "label"], [("a.png", "red")]))["rows"] == 1
    for name in ("../private.png", tmp_path / "private.png", ".hidden/b.png", "link.png"):
        with pytest.raises(InputError, match="outside the workspace"):
            read(table("other.csv", ["image", "label"], [("a.png", "red"), (name, "blue")]))
