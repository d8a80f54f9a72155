"""`luthier predict` and `luthier.load`."""

import csv
import json
import math
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from cli.test_chat import TOKENIZER, plain_reply
from generation.test_engine import plain_log_probs
from helpers import END, chat, plain_model, write_jsonl

import luthier
from luthier import InputError
from luthier.storage import Journal

LABELS = ("red", "blue sky", "=1+1")


@pytest.fixture(scope="module")
def labeller(tiny, tmp_path_factory):
    """Hardly trained, so that only the constraint makes its answers labels."""
    folder = tmp_path_factory.mktemp("labeller")
    rows = [{"id": n, "body": f"what is {n}", "team": LABELS[n % 3]} for n in range(30)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LUTHIER_CACHE", str(folder / "cache"))
        options = {"prompt": "body", "answer": "team", "system": "Colour:", "steps": 8, "lr": 1e-2, "eval_rows": 0}
        return luthier.train(rows, model=tiny(), out=folder / "run", set={"runtime.device": "cpu"}, **options)


def tickets(count=9):
    return [{"note": f'a, "b"\n{n}', "body": f"the sea {n * 37}", "id": f"00{n}"} for n in range(count)]


def write_csv(name, rows, **dialect):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return name


def read(name):
    if name.endswith(".parquet"):
        return pyarrow.parquet.read_table(name).to_pylist()
    if name.endswith(".xlsx"):
        header, *lines = openpyxl.load_workbook(name).active.values
        return [{key: cell or "" for key, cell in zip(header, line, strict=True)} for line in lines]
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def best_label(network, text):
    prompt = TOKENIZER.apply_chat_template(chat(text, system="Colour:")["messages"], add_generation_prompt=True)
    scores = {
        label: math.exp(plain_log_probs(network, prompt["input_ids"], TOKENIZER.encode(label + END)).sum())
        for label in LABELS
    }
    return max(scores.items(), key=lambda pair: pair[1])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".xlsx", ".parquet"])
def test_every_row_and_column_is_kept_and_the_label_is_the_most_probable(labeller, tiny, cli, suffix):
    status, out, _ = cli("predict", labeller.path, write_csv("new.csv", tickets()), "--out", f"out{suffix}", "--json")
    assert (status, json.loads(out)["rows"], json.loads(out)["prompt_columns"]) == (0, 9, ["body"])
    network = plain_model(tiny(), labeller.output)
    for row, given in zip(read(f"out{suffix}"), tickets(), strict=True):
        label, probability = best_label(network, given["body"])
        assert list(row) == [*given, "prediction", "confidence", "problem"]
        assert given.items() <= row.items()
        assert (row["prediction"].removeprefix("'"), row["problem"]) == (label, "")
        assert float(row["confidence"]) == pytest.approx(probability, rel=2e-3)
    assert sorted(path.name for path in Path().iterdir()) == ["new.csv", f"out{suffix}"]


def test_the_answers_of_a_file_to_score_on_do_not_reach_the_prompt(labeller):
    rows = [{"Message": row["body"], "team": "a long and telling answer"} for row in tickets()]
    report = luthier.predict(labeller.path, write_csv("new.csv", rows, delimiter=";"), "a.jsonl")
    luthier.predict(labeller.path, tickets(), "b.jsonl")
    assert report["prompt_columns"] == ["Message"]
    assert [row["confidence"] for row in read("a.jsonl")] == [row["confidence"] for row in read("b.jsonl")]


def test_without_constraints_the_answer_is_plain_transformers(labeller, tiny):
    luthier.predict(labeller.path, tickets(3), "out.jsonl", constrain=False, max_new_tokens=6)
    network = plain_model(tiny(), labeller.output)
    expected = [plain_reply(network, row["body"], system="Colour:", count=6).strip() for row in tickets(3)]
    assert [row["prediction"] for row in read("out.jsonl")] == expected


def test_a_bad_row_gets_a_problem_and_costs_no_other(labeller):
    lines = ['{"body": "the sea"}', '{"body": ""}', "{broken", json.dumps({"body": "7 " * 600}), '{"body": "the sky"}']
    Path("new.jsonl").write_text("\n".join(lines))
    report, rows = luthier.predict(labeller.path, "new.jsonl", "out.jsonl"), read("out.jsonl")
    assert [bool(row["prediction"]) for row in rows] == [True, False, False, False, True]
    assert "empty" in rows[1]["problem"]
    assert "new.jsonl" in rows[2]["problem"]
    assert "tokens" in rows[3]["problem"]
    assert report["problems"] == 3
    assert "3 rows could not be answered" in report["warnings"][-1]


def test_a_formula_stays_text(train):
    run = train([{"prompt": f"what is {n}", "answer": ("=1+1", "@SUM(A1)")[n % 2]} for n in range(8)], steps=1)
    for name in ("out.csv", "out.xlsx"):
        luthier.predict(run.path, [{"prompt": "=2+2", "size": -5}], name)
    assert read("out.csv")[0]["prediction"] in ("'=1+1", "'@SUM(A1)")
    assert (read("out.csv")[0]["prompt"], read("out.csv")[0]["size"]) == ("'=2+2", "-5")
    assert [cell.data_type for cell in openpyxl.load_workbook("out.xlsx").active[2]][:3] == ["s", "n", "s"]


def test_nothing_is_overwritten(labeller):
    write_csv("new.csv", [{"body": "the sea", "prediction": "mine"}])
    with pytest.raises(InputError, match="never overwritten"):
        luthier.predict(labeller.path, "new.csv", "new.csv")
    report = luthier.predict(labeller.path, "new.csv", "out.csv")
    assert read("out.csv")[0]["input_prediction"] == "mine"
    assert "input_prediction" in report["warnings"][0]


def test_it_goes_on_where_it_was_killed_and_only_with_the_same_rows(labeller, monkeypatch):
    files, append = [write_csv("a.csv", tickets(4)), write_csv("b.csv", tickets(12)[4:])], Journal.append

    def dying(journal, prediction):
        if len(list(journal.lines())) == 1 + 6:
            journal.file.write(b'["re')
            raise KeyboardInterrupt
        append(journal, prediction)

    luthier.predict(labeller.path, files, "whole.csv")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Journal, "append", dying)
        luthier.predict(labeller.path, files, "out.csv")
    assert not Path("out.csv").exists()
    for other in ({"data": files[::-1]}, {"data": files, "system": "yes"}):
        with pytest.raises(InputError, match="other data, another model or other settings"):
            luthier.predict(labeller.path, out="out.csv", **other)
    assert luthier.predict(labeller.path, files, "out.csv")["resumed_at"] == 6
    for ours, whole in zip(read("out.csv"), read("whole.csv"), strict=True):
        assert float(ours.pop("confidence")) == pytest.approx(float(whole.pop("confidence")), rel=2e-3)
        assert ours == whole


def test_a_model_trained_on_json_gives_json_or_a_problem(train):
    rows = [{"prompt": f"what is {n}", "answer": json.dumps({"number": n})} for n in range(40)]
    model = luthier.load(train(rows, steps=40, lr=2e-2).path)
    found = model.predict([f"what is {n}" for n in range(40, 46)], max_new_tokens=60)
    assert all(isinstance(json.loads(row["prediction"]), dict) for row in found)
    with pytest.warns(UserWarning, match="could not be answered"):
        (cut,) = model.predict(["what is 3"], max_new_tokens=2)
    assert (cut["prediction"], cut["problem"]) == ("", "the answer did not end within 2 tokens")


@pytest.mark.parametrize(
    ("answers", "described"),
    [
        (["yes", "no"] * 10, "one of 2 labels"),
        ([str(1 + n % 5) for n in range(20)], "one of 5 labels"),
        ([str(n % 20) for n in range(60)], "free text"),
        (["yes"] * 10 + [f"no {n}" for n in range(10)], "free text"),
        (['{"a": 1}', "[2]"] * 5, "JSON"),
        (['{"a": 1}'] * 5 + [f"no {n}" for n in range(5)], "free text"),
    ],
)
def test_only_closed_sets_of_answers_are_labels(train, answers, described):
    run = train([{"prompt": f"what is {n}", "answer": answer} for n, answer in enumerate(answers)], steps=1)
    assert described in repr(luthier.load(run.path))


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"ticket": {"text": "the sea"}, "id": 1}, {"prompt": "ticket.text", "answer": "team"}),
        ({"instruction": "what is", "input": "the sea"}, {"template": "alpaca", "answer": "team"}),
        ({"title": "the sky", "body": "the sea"}, {"prompt": "body,title", "answer": "team"}),
    ],
)
def test_a_row_is_put_to_the_model_exactly_as_in_training(train, inspect, tiny, row, options):
    source = write_jsonl("train.jsonl", [row | {"team": "red"}, row | {"team": "blue"}] * 2)
    run = train(source, **options)
    network, scores = plain_model(tiny(), run.output), []
    for item in inspect(source, **options)["preview"]:
        start = item["weights"].index(1)
        end = start + item["weights"].count(1)
        scores.append(math.exp(plain_log_probs(network, item["tokens"][:start], item["tokens"][start:end]).sum()))
    luthier.predict(run.path, [row], "out.jsonl")
    for found in (read("out.jsonl")[0], luthier.load(run.path).predict([row])[0]):
        assert row.items() <= found.items()
        assert found["confidence"] == pytest.approx(max(scores), rel=2e-3)


def test_a_loaded_model_takes_texts_rows_and_conversations(labeller, tiny):
    model, (label, _) = luthier.load(labeller.path), best_label(plain_model(tiny(), labeller.output), "the sea")
    turns = chat("the sea")["messages"]
    for rows in (["the sea"], [{"id": 1, "body": "the sea"}], [turns], ["the sea", {"body": "the sea"}, turns]):
        assert [row["prediction"] for row in model.predict(rows)] == [label] * len(rows)
    assert model.chat("the sea") == model.chat(turns) == label
    assert {model.chat("the sea", temperature=2.0, seed=seed) for seed in range(8)} <= set(LABELS)
    assert model.predict([]) == []
    with pytest.raises(InputError, match="should be a list"):
        model.predict("the sea")


def test_columns_that_only_share_a_name_with_a_system_prompt_or_tools_are_not_shown(labeller):
    rows = [row | {"system": "Windows", "history": "new customer", "tools": "hammer"} for row in tickets()]
    report = luthier.predict(labeller.path, write_csv("extra.csv", rows), "extra.jsonl")
    luthier.predict(labeller.path, write_csv("plain.csv", tickets()), "plain.jsonl")
    assert [row["confidence"] for row in read("extra.jsonl")] == [row["confidence"] for row in read("plain.jsonl")]
    assert any("not shown system or history or tools" in each for each in report["warnings"])


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("gaps.csv", 'body\nsky\n\n""\nsea\n\n', "2 empty lines"),
        ("gaps.txt", "sky\n\nsea\n\n", "1 empty line"),
        ("list.csv", "1 sky\n2 sea\n3 the\n", "'1 sky' is read as the column's name"),
    ],
)
def test_lines_that_get_no_answer_are_named(labeller, name, text, said):
    Path(name).write_text(text)
    report = luthier.predict(labeller.path, name, "out.csv")
    assert (report["rows"], sum(said in each for each in report["warnings"])) == (2, 1)


def test_a_file_of_answers_alone_is_refused(labeller):
    with pytest.raises(InputError, match="the one with the answers"):
        luthier.predict(labeller.path, write_csv("teams.csv", [{"team": "red"}]), "out.csv")
