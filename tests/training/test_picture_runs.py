"""Whole runs on pictures, from a folder to what ships."""

import csv
import shutil
from pathlib import Path

import openai
import pytest
from helpers import assert_same_weights, losses, write_jsonl
from server.test_server import serving
from tiny_vision import FAMILIES, as_url, asking, coloured_folder, picture, plain_reply, saved
from transformers import AutoImageProcessor, AutoModelForImageTextToText

import luthier
from luthier import InputError
from luthier.model.tower import Tower
from luthier.storage import cache_root
from luthier.tasks.scores import Question
from luthier.tasks.transcription import ACCURACY

SMALL = {"model.picture_size": 32}
NEW = {colour: picture(99, colour=colour) for colour in ("red", "blue", "green")}


@pytest.fixture(scope="module")
def run(seeing, tmp_path_factory):
    """No test may change it. Its pictures are gone."""
    folder = tmp_path_factory.mktemp("pictures")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUTHIER_CACHE", str(folder / "cache"))
        options = {"method": "full", "lr": 3e-3, "steps": 90, "eval_rows": 12, "set": SMALL}
        run = luthier.train(coloured_folder(folder / "data", 16), model=seeing(), out=folder / "run", **options)
    shutil.rmtree(folder / "data")
    return run


def test_the_verdict_has_the_tower_s_baseline_and_the_report_the_pictures(run):
    baselines = {each["name"]: each["score"] for each in run.result["baselines"]}
    assert (run.result["verdict"]["outcome"], run.result["task"]["after"], baselines["embeddings"]) == ("better", 1, 1)
    assert "linear" not in baselines and run.result["samples"][0]["prompt"].endswith(".png]")
    assert 'src="data:image/jpeg' in (run.path / "report.html").read_text()
    assert AutoImageProcessor.from_pretrained(run.output).do_image_splitting is False


def test_its_held_out_pictures_stay_with_the_run(run, monkeypatch):
    monkeypatch.setattr("luthier.data.pictures._on_disk", {})
    assert luthier.evaluate(shutil.copytree(run.path, "moved"))["task"]["after"] == 1


def test_predict_on_a_folder_and_from_python(run):
    for colour, image in NEW.items():
        saved(image, f"new/{colour}.png")
    Path("new/torn.png").write_text("no")
    luthier.predict(run, "new", "out.csv")
    rows = {row["image"]: row for row in csv.DictReader(Path("out.csv").read_text(encoding="utf-8-sig").splitlines())}
    assert [rows[f"{colour}.png"]["prediction"] for colour in NEW] == list(NEW)
    assert "is damaged" in rows["torn.png"]["problem"]
    given = [NEW["red"], Path("new/blue.png"), "new/green.png", {"image": as_url(NEW["red"])}]
    assert [row["prediction"] for row in luthier.load(run).predict(given)] == [*NEW, "red"]
    with pytest.raises(InputError, match="has no pictures, and the model was trained on some"):
        luthier.predict(run, write_jsonl("words.jsonl", [{"text": "the sea"}]), "other.csv")


def test_chat_takes_a_picture(run, cli, tiny):
    status, out, _ = cli("chat", run.path, "--image", saved(NEW["blue"], "a.png"))
    assert (status, out.strip()) == (0, "blue")
    assert luthier.chat(run, "", image=NEW["green"]) == luthier.chat(run, [asking(NEW["green"])]) == "green"
    assert "reads only text" in cli("chat", tiny(), "--image", "a.png", "--message", "what")[2]


def test_the_server_takes_data_urls_and_reads_no_file(run):
    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        return client.chat.completions.create(model="own", messages=[{"role": "user", "content": content}])

    with serving(own=run.path) as served:
        client = openai.OpenAI(base_url=f"{served.address}/v1", api_key="none", max_retries=0)
        assert [ask(as_url(image)).choices[0].message.content for image in NEW.values()] == list(NEW)
        part = {"type": "input_image", "image_url": as_url(NEW["red"])}
        assert client.responses.create(model="own", input=[{"role": "user", "content": [part]}]).output_text == "red"
        path = Path(saved(NEW["red"], "a.png")).absolute()
        for url in (str(path), path.as_uri(), f"{served.address}/health"):
            with pytest.raises(openai.BadRequestError, match="should be a data URL"):
                ask(url)
        with pytest.raises(openai.BadRequestError, match="is damaged"):
            ask("data:image/png;base64,AAAA")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_merged_export_answers_alike_in_plain_transformers(train, seeing, family):
    run = train(coloured_folder("data", 4), model=seeing(family), eval_rows=3, lr=0.01, system="the sky", set=SMALL)
    report = luthier.export(run, "merged", "merged", dtype="fp32")
    assert report["same_answers"] == report["compared_answers"] == report["through_template"] == 3
    network, messages = AutoModelForImageTextToText.from_pretrained("merged"), [asking(picture(5, (70, 50)), "the")]
    assert luthier.chat(run, messages, max_new_tokens=6) == plain_reply(network, "merged", family, messages, 6)
    if family == "qwen2_5_vl":
        with pytest.raises(InputError, match="vision tower"):
            luthier.export(run, "gguf", "a.gguf")


def test_the_tower_sees_each_picture_once_for_all_epochs_and_runs(train, seeing, monkeypatch, cli):
    seen, compute = [], Tower._computed
    monkeypatch.setenv("LUTHIER_CACHE", "cache")
    monkeypatch.setattr(Tower, "_computed", lambda self, key: seen.append(key) or compute(self, key))
    data, options = coloured_folder("data", 8), {"model": seeing(), "epochs": 2, "eval_rows": 3, "set": SMALL}
    first = train(data, **options)
    luthier.evaluate(first)
    assert losses(train(data, **options)) == losses(first)
    train(data, **options | {"method": "full"})
    assert len(seen) == len(set(seen)) == 24
    size = sum(path.stat().st_size for path in (cache_root() / "features").rglob("*.safetensors"))
    assert size == pytest.approx(first.events("plan")[0]["pictures"]["cache_bytes"], rel=0.5)
    train(data, **options | {"set": {"model.picture_size": 64}})
    assert len(seen) == 48
    assert "Pictures' features" in cli("clean")[1]


def test_a_run_resumes_bit_for_bit_and_refuses_a_changed_picture(train, crashed, seeing):
    options = {"source": coloured_folder("data", 4), "model": seeing(), "steps": 6, "save_every": 2, "set": SMALL}
    run = crashed(at={"event": "step", "step": 5}, **options)
    saved(picture(77), "data/red/0.png")
    with pytest.raises(InputError, match="has changed since the run began"):
        luthier.resume(run)
    coloured_folder("data", 4)
    assert_same_weights(luthier.resume(run).output, train(**options).output)


def test_rows_with_and_without_pictures_mix_on_two_ranks(train, seeing):
    rows = [{"question": f"what is {n}", "answer": "red", "images": []} for n in range(9)]
    for number in (0, 4):
        rows[number]["images"] = [saved(picture(number), f"{number}.png")]
    options = {"source": write_jsonl("rows.jsonl", rows), "model": seeing(), "batch_size": 2, "steps": 5, "set": SMALL}
    assert losses(train(devices=2, **options)) == pytest.approx(losses(train(**options)), rel=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_dpo_learns_which_answer_goes_with_which_picture(train, seeing, family):
    rows = [
        {
            "images": [saved(picture(n, colour=good), f"{good}{n}.png")],
            "prompt": "what",
            "chosen": good,
            "rejected": bad,
        }
        for good, bad in (("red", "blue"), ("blue", "red"))
        for n in range(12)
    ]
    options = {"objective": "dpo", "lr": 5e-3, "steps": 40, "eval_rows": 8, "batch_size": 8, "set": SMALL}
    run = train(write_jsonl("rows.jsonl", rows), model=seeing(family), **options)
    assert losses(run)[0] == pytest.approx(0.6931, abs=0.01)
    assert run.result["task"]["after"] == 1


@pytest.mark.parametrize("options", [{"stream": True}, {"shard": True}, {"set": {"training.prompt_noise": 0.1}}])
def test_what_does_not_go_with_pictures_is_refused(train, seeing, options):
    with pytest.raises(InputError, match="does not work with pictures"):
        train(coloured_folder("data", 2), model=seeing(), **options)


def test_text_in_pictures_is_scored_by_its_characters(train, seeing):
    rows = [{"file_name": saved(picture(n), f"{n}.png"), "text": f"the sea is {n} and the sky"} for n in range(12)]
    task = train(write_jsonl("metadata.jsonl", rows), model=seeing(), eval_rows=4, set=SMALL).result["task"]
    assert (task["kind"], task["after"]) == ("transcription", max(0, 1 - task["character_error_rate"]))
    questions = [Question(at, [], "", text, 9, True, at) for at, text in enumerate(("kitten", "flaw"))]
    assert ACCURACY(questions, ["sitting", "lawn"]).score == 1 - (3 + 2) / 10


def test_thin_pictures_are_padded_when_asked_and_the_saved_model_remembers_it(train, seeing):
    for number in range(6):
        saved(picture(number, (64, 4)), f"data/{'ab'[number % 2]}/{number}.png")
    assert "picture_ratio=5" in str(luthier.inspect("data", model=seeing())["warnings"])
    run = train("data", model=seeing(), eval_rows=0, lr=1e-5, set=SMALL | {"model.picture_ratio": 4})
    assert "picture_ratio" not in str(run.events("plan")[0]["warnings"])
    assert "at most 4 times" in luthier.export(run, "merged", "merged", dtype="fp32")["warnings"][0]
    thin, padded = picture(9, (64, 4)), picture(0, (64, 16))
    padded.paste("white", (0, 0, 64, 16))
    padded.paste(thin, (0, 6))
    network = AutoModelForImageTextToText.from_pretrained("merged")
    expected, stretched = (plain_reply(network, "merged", "idefics3", [asking(x, "the")], 12) for x in (padded, thin))
    assert expected != stretched
    for model in (run, "merged"):
        assert luthier.chat(model, [asking(thin, "the")], max_new_tokens=12) == expected


def test_the_space_and_the_role_around_a_turn_are_the_template_s(train, seeing):
    Path("chat.jinja").write_text(
        "{% for m in messages %}{{ m.role | capitalize }}:{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else ' ' + part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
        "{{ 'Assistant:' if add_generation_prompt }}"
    )
    options = {"method": "full", "lr": 3e-3, "steps": 60, "eval_rows": 3, "template": "chat.jinja", "set": SMALL}
    run = train(coloured_folder("data", 8), model=seeing(), **options)
    assert luthier.chat(run, [asking(NEW["red"])]) in NEW
    worst = run.result["worst"][0]
    assert worst["prompt"].startswith("[picture") and worst["thumbnails"][0] in (run.path / "report.html").read_text()
