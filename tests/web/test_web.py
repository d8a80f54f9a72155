"""The web page's parts that need no browser."""

import json
import os
import shlex
import shutil
import socket
from pathlib import Path

import gradio as gr
import pytest
import torch
from helpers import free_port, write_jsonl
from steps import example, resolved
from torch.utils.flop_counter import FlopCounterMode

import luthier
from luthier import InputError, RunError
from luthier.api.common import libraries
from luthier.data.corpus.corrections import corrected_rows
from luthier.model.building import training_skeleton
from luthier.model.planning import useful_flops
from luthier.recipe.command import train_command
from luthier.recipe.loading import load_recipe
from luthier.runs.history import line_plot
from luthier.runs.run import locked
from luthier.web import fields, form
from luthier.web.apart import call_apart
from luthier.web.form import RECIPE, locate
from luthier.web.live import follow
from luthier.web.models import objectives_for
from luthier.web.new_run import NewRunTab
from luthier.web.runs_tab import RunsTab
from luthier.web.use_tab import ModelServer
from luthier.web.workspace import Workspace, require_confined
from luthier.weights.model_spec import read_model_spec


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    root = tmp_path / "workspace"
    (root / "linked").mkdir(parents=True)
    for path in (tmp_path / "secret.txt", root / "rows.csv", root / ".hidden.csv"):
        path.write_text("prompt,answer\na,b\n")
    (root / "linked" / "secret.txt").symlink_to(tmp_path / "secret.txt")
    monkeypatch.chdir(root)
    return Workspace(root, 1)


@pytest.mark.parametrize(
    "setting",
    [
        *(f"data={path!r}" for path in ("../secret.txt", "/etc", "~/x.txt", "linked", "*/*.txt", "*/../../*", ".h*")),
        *(f"{key}=../secret.txt" for key in ("eval.data", "data.template", "model", "model.tokenizer", "teacher")),
        *(f"{key}=../new" for key in ("model.start_from", "out", "markers.while_training")),
        "stages=[{data: ../secret.txt}]",
        "export={to: merged, out: '{run}/../../../x'}",
    ],
)
def test_the_browser_cannot_leave_the_workspace(workspace, setting):
    with pytest.raises(InputError, match="outside the workspace"):
        require_confined(load_recipe({"data": "rows.csv"}, overrides=[setting]), workspace)


@pytest.mark.parametrize(
    "setting",
    [
        "model.trust_remote_code=true",
        "model.attention=someone/kernel",
        "rewards=mine.py:score",
        "rewards=judge:a/b",
        "teacher=big@http://127.0.0.1:1/v1",
        "model.config={_attn_implementation: someone/kernel}",
        "lora.options={megatron_core: os}",
        "stages=[{teacher: {name: a/b, trust_remote_code: true}}]",
    ],
)
def test_the_browser_cannot_turn_on_remote_code(workspace, setting):
    with pytest.raises(InputError, match="only from a terminal"):
        require_confined(load_recipe({"data": "rows.csv"}, overrides=[setting]), workspace)


def test_workspace_files_and_hub_names_are_offered_and_allowed(workspace):
    Path("template.json").write_text('{"prompt_input": "{instruction}{input}", "prompt_no_input": "{instruction}"}')
    assert workspace.files() == (["rows.csv"], ["template.json"])
    require_confined(load_recipe({"data": ["r*.csv", "team/set", "hf://datasets/a/b"], "out": "runs/a"}), workspace)


def test_an_upload_never_replaces_another(workspace, tmp_path):
    incoming, names = tmp_path / ".a b.csv.gz", []
    for content in ("one", "two", "one"):
        incoming.write_text(content)
        names.append(workspace.add_upload(incoming))
    assert names[0] == names[2] != names[1]
    assert [Path(name).read_text() for name in names] == ["one", "two", "one"]
    assert all(map(workspace.holds, names))


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "sky", "answer": "blue"}\n{"prompt": "sea", "answer": "green"}',
        '[{"prompt": "sky", "answer": "blue"},\n {"prompt": "sea", "answer": "green"}]',
        "[1] sky\n/\nblue\n####\nsea\n/\ngreen",
        "sky\n/ \nblue\n####  \nsea\n/\t\ngreen\n  \n",
    ],
)
def test_pasted_text(workspace, trained, text):
    assert trained(workspace.add_pasted(text)) == ["blue<|im_end|>", "green<|im_end|>"]


def test_edited_fields_win_and_the_rest_follow_the_yaml():
    typed = {"lora.target_modules": "q_proj, v_proj", "optimizer.lr": "3e-4", "data.separators.answer": r"\n=\n"}
    draft = form.reconcile("lora: {rank: 4, dora: true}\noptimizer: {lr: 1}", fields.EMPTY | typed, fields.EMPTY)
    recipe = load_recipe(draft.settings)
    assert (recipe.lora.target_modules, recipe.lora.dora, recipe.optimizer.lr) == (("q_proj", "v_proj"), True, 3e-4)
    assert (recipe.data.separators.answer, draft.values["lora.rank"]) == ("\n=\n", "4")
    emptied = form.reconcile(draft.text, draft.values | dict.fromkeys([*typed, "lora.rank"], ""), draft.values)
    assert emptied.settings == {"lora": {"dora": True}}


@pytest.mark.parametrize(
    ("typed", "section"),
    [
        ({"lora.rank": "0"}, "Method"),
        ({"teacher.alpha": "0.3"}, "Teacher"),
        ({"teacher.name": "./nothing"}, "Teacher"),
        ({"model.name": "./nothing"}, "model"),
        ({"data.sources": "nothing.csv"}, "data"),
        ({"data.answer": "nothing"}, "columns"),
        ({"eval.rows": "500"}, "Evaluation and saving"),
        ({"eval.data": "nothing.csv"}, "Evaluation and saving"),
        ({"lora.target_modules": "nothing"}, "Method"),
    ],
)
def test_an_error_is_placed_beside_its_cause(tiny, data, typed, section):
    values = fields.EMPTY | {"data.sources": Path(data).name, "model.name": tiny()} | typed
    with pytest.raises(InputError) as error:
        luthier.train(config=form.reconcile("", values, fields.EMPTY).settings)
    assert locate(error.value).section == section, error.value


@pytest.mark.parametrize(
    "settings",
    [
        {"data": {"sources": ["a b.csv", "c.csv"], "system": "-it's $HOME\n`x`", "separators": {"answer": "\n=\n"}}},
        {"data": {"sources": {"path": "a/b", "limit": 3}, "stream": True}, "eval": {"rows": 0.1, "data": "e.csv"}},
        {"lora": {"target_modules": ["no"], "options": {"a": 1e-5}}, "trackers": {"wandb": {}}, "teacher": "a/b"},
        {"optimizer": {"lr": 1e-5}, "stages": [{"optimizer": {"lr": 0.5}}], "out": "x", "training": {"epochs": 2}},
    ],
)
def test_the_command_shown_means_the_same_recipe(cli, monkeypatch, settings):
    def note(data, *, config, set, on_event, detach, queue, resume, **options):
        meant.append(load_recipe(config, {"data": data, **options}, set))
        raise InputError("Not trained.")

    meant, recipe = [], load_recipe(settings)
    monkeypatch.setattr(luthier, "train", note)
    cli(*shlex.split(train_command(recipe))[1:])
    assert meant == [recipe]


def test_a_long_run_is_read_once_and_drawn_small(train):
    run = train(steps=1)
    (first,) = run.events("step")
    with run.events_path.open("a") as log:
        log.writelines(json.dumps(first | {"step": step, "loss": 1e5 / step}) + "\n" for step in range(2, 100_001))
    (training, _) = follow(run).curves["loss"]
    assert training.points[-1] == pytest.approx((1e5, 1), rel=2e-3)
    assert len(line_plot([training], "Loss", "step")) < 10_000
    assert follow(run).curves["loss"][0] is training


@pytest.fixture
def new_run(workspace):
    with gr.Blocks(analytics_enabled=False):
        return NewRunTab(workspace)


def test_an_uploaded_template_is_offered_at_once(new_run, tmp_path):
    (tmp_path / "t.json").write_text('{"prompt_input": "{instruction}{input}", "prompt_no_input": "{instruction}"}')
    shown = new_run._take_upload(str(tmp_path / "t.json"))
    assert "uploads/t.json" in shown[new_run.controls[fields.TEMPLATE.path]]["choices"]


def typed_into(tab, recipe, pasted="", **edits):
    values = form.reconcile(recipe, fields.EMPTY, fields.EMPTY).values
    typed = {control: edits.get(path.replace(".", "_"), values[path]) for path, control in tab.controls.items()}
    return typed | {tab.yaml: recipe, tab.settled: json.dumps(values), tab.pasted: pasted, tab.typed_last: "field"}


def test_a_late_preview_keeps_what_start_refused(new_run):
    typed = typed_into(new_run, "{data: rows.csv, out: linked}")
    with pytest.raises(InputError, match="already holds"):
        new_run._start(typed)
    assert "already holds" in next(new_run._preview(typed[new_run.yaml]))[new_run.problems["Evaluation and saving"]]


def test_the_box_s_text_is_the_data_until_other_data_is_chosen(new_run):
    first = new_run._draft(typed_into(new_run, "data: rows.csv", "sky\n/\nblue"))
    second = new_run._draft(typed_into(new_run, first.text, "sea\n/\ngreen"))
    assert [Path(each.values["data.sources"]).read_text()[:3] for each in (first, second)] == ["sky", "sea"]
    shown = new_run._settle(typed_into(new_run, second.text, "sea\n/\ngreen", data_sources="rows.csv"))
    assert (shown[new_run.pasted], form.data_in(shown[new_run.previewed])) == ("", "rows.csv")


@pytest.mark.parametrize(
    ("name", "header", "kept"),
    [
        ("rows-2.csv", "prompt,answer", {"answer": "answer", "template": "alpaca"}),
        ("others.csv", "id,answer", {"answer": "answer"}),
        ("others.csv", "body,team", {}),
    ],
)
def test_columns_and_the_template_follow_the_data(new_run, name, header, kept):
    Path(name).write_text(f"{header}\n1,2\n")
    typed = typed_into(new_run, "data: {sources: rows.csv, answer: answer, template: alpaca}", data_sources=name)
    assert new_run._draft(typed).settings == {"data": {"sources": name, **kept}}


def test_several_prompt_columns_can_be_picked_and_stay_for_a_file_that_has_them(new_run):
    for name in ("first.csv", "second.csv"):
        Path(name).write_text("head,body,team\nLate,Where is it?,post\n")
    offered = new_run._offer_columns(load_recipe({"data": {"sources": "first.csv", "prompt": "head"}}), None)
    assert ("head + body", "head,body") in offered[new_run.controls[fields.PROMPT.path]]["choices"]
    typed = typed_into(new_run, "data: {sources: first.csv, prompt: [head, body]}", data_sources="second.csv")
    assert load_recipe(new_run._draft(typed).settings).data.prompt == "head,body"


def test_going_on_from_a_run_shows_and_uses_its_model(new_run, train, tiny):
    train(steps=1, out="first")
    draft = new_run._draft(typed_into(new_run, "model: someone/else", model_start_from="first"))
    assert (draft.settings, draft.values["model.name"]) == ({"model": {"start_from": "first"}}, tiny())
    assert new_run._draft(typed_into(new_run, draft.text)).values["model.name"] == tiny()


def test_the_model_stays_when_the_run_to_go_on_from_is_cleared(new_run, train, tiny):
    train(steps=1, out="first")
    typed = typed_into(new_run, "model: {start_from: first}", model_start_from="", model_name=tiny())
    typed[new_run.settled] = json.dumps(json.loads(typed[new_run.settled]) | {"model.name": tiny()})
    assert new_run._draft(typed).settings == {"model": {"name": tiny()}}


def test_the_row_shape_and_the_task_go_with_their_file(new_run):
    draft = new_run._draft(
        typed_into(new_run, "data: {sources: rows.csv, format: text, task: text}", data_sources="b.csv")
    )
    assert (draft.settings, draft.reset) == ({"data": {"sources": "b.csv"}}, ["Task", "Row shape"])


@pytest.mark.parametrize(("yaml_is_newer", "steps"), [(True, 7), (False, 5)])
def test_the_last_thing_typed_wins_and_other_edits_are_kept(yaml_is_newer, steps):
    values = fields.EMPTY | {"training.steps": "5", "lora.rank": "4"}
    draft = form.reconcile("training: {steps: 7}", values, fields.EMPTY, yaml_is_newer=yaml_is_newer)
    assert draft.settings == {"training": {"steps": steps}, "lora": {"rank": 4}}


def test_a_rejected_column_makes_pairs():
    draft = form.reconcile("", fields.EMPTY | {"data.answer": "nice", "rejected": "curt"}, fields.EMPTY)
    assert draft.settings == {"data": {"answer": "nice,curt"}, "objective": "dpo"}
    assert [draft.values[path] for path in ("data.answer", "rejected", "objective")] == ["nice", "curt", "dpo"]
    again = form.reconcile(draft.text, draft.values | {"objective": "sft"}, draft.values)
    assert (again.settings, again.values["rejected"]) == ({"data": {"answer": "nice"}}, "")


@pytest.mark.parametrize(("old", "typed", "new"), [("a", "b", "b"), (["a"], "b, c", ["b", "c"]), (1.5, "2,5", 2.5)])
def test_a_correction_has_the_type_of_its_column(old, typed, new):
    rows = [{"id": n, "text": text, "label": old} for n, text in enumerate(["=1+1", "the sky", "The  sky", "sea"])]
    data = load_recipe({"data": {"sources": write_jsonl("rows.jsonl", rows), "answer": "label"}}).data
    found = list(corrected_rows(data, "label", {"'=1+1": typed, "the sky": typed}, [({"text": "new"}, typed)]))
    assert found == [*(row | {"label": new} for row in rows[:3]), rows[3], {"text": "new", "label": new}]
    with pytest.raises(InputError, match="no longer has the row 'gone'"):
        list(corrected_rows(data, "label", {"gone": typed}, []))


def test_what_is_typed_is_not_read_as_yaml():
    typed = {"data.answer": "1e3", "data.subset": "010", "training.steps": "010", "rewards.use": "regex:a, b\nlength"}
    draft = form.reconcile("", fields.EMPTY | typed, fields.EMPTY)
    recipe = load_recipe(form.settings_in(draft.text))
    assert (recipe.data.answer, recipe.data.subset, recipe.training.steps) == ("1e3", "010", 10)
    assert recipe.rewards.use == ("regex:a, b", "length")


@pytest.mark.parametrize(
    ("row", "offered"),
    [
        ({"prompt": "sky", "answer": "blue"}, "sft grpo"),
        ({"prompt": "sky", "chosen": "blue", "rejected": "red"}, "sft dpo kto orpo simpo grpo"),
        ({"prompt": "sky", "completion": "blue", "label": True}, "sft kto grpo"),
        ({"input_ids": [5, 6, 7]}, "sft"),
    ],
)
def test_the_objectives_that_fit_the_data_are_offered(tiny, row, offered):
    recipe = load_recipe({"data": write_jsonl("rows.jsonl", [row]), "model": tiny()})
    assert objectives_for(recipe) == offered.split()


def test_a_resumed_run_shows_its_checkpoint_s_step_at_once(crashed):
    run = crashed(at={"event": "step", "step": 3}, save_every=2)
    assert follow(run).state()["step"] == 3
    with locked(run.path):
        run.log({"event": "start"})
        state = follow(run).state()
    assert (state["step"], state["finishes"], state["phase"]) == (2, None, "Starting")
    assert "1 step after the last checkpoint" in state["notices"][-1]


def test_a_look_at_unchanged_runs_renders_nothing(workspace, train, monkeypatch):
    train(steps=1, out="first")
    with gr.Blocks(analytics_enabled=False):
        tab = RunsTab(workspace)
    sent = tab._look("first", [], "{}")[tab.sent]
    monkeypatch.setattr(tab, "_views", lambda *_: pytest.fail("it was rendered again"))
    assert list(tab._look("first", [], sent)) == [tab.sent]


def test_errors_speak_of_the_form():
    advised = locate(
        InputError("a.txt, line 1", "is bad.", "Leave such rows out with --bad-rows skip.", key="data.sources")
    )
    assert advised.text.endswith('Leave such rows out with "Unreadable rows" skip.')
    said = "It says '--lr'. Lower --lr, or add --set data.header=false. Or run: luthier eval a --metric chrf"
    assert fields.in_page_words(said) == (
        'It says \'--lr\'. Lower "Learning rate", or add "data.header: false" in the recipe. '
        "Or run: luthier eval a --metric chrf"
    )
    assert locate(InputError("recipe: lora.ranks", "no such setting.", key="lora.ranks")).section == RECIPE


def test_a_message_from_another_process_arrives_whole():
    with pytest.raises(InputError, match=r"first: no such setting.*\n.*second: no such setting") as refused:
        call_apart("dry_run", config={"first": 1, "second": 2})
    assert [each.key for each in (refused.value, *refused.value.others)] == ["first", "second"]


def test_a_server_that_cannot_start_says_why(workspace):
    server = ModelServer()
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Pick another port"):
        server.start(workspace.root / "linked", taken.getsockname()[1])
    with pytest.raises(RunError, match="linked"):
        server.start(workspace.root / "linked", free_port())
    assert not server.is_up


def test_a_damaged_or_diverged_run_leaves_the_others_in_view(workspace, train):
    run = train(steps=1, out=workspace.root / "diverged")
    for name, content in (("result.json", "{"), ("run.json", '{"stages": 1}'), ("events.jsonl", '{"event": "step"}\n')):
        shutil.copytree(run.path, workspace.root / f"bad-{name}").joinpath(name).write_text(content)
    with run.events_path.open("a") as log:
        log.write(json.dumps(run.events("step")[0] | {"step": 2, "loss": None}) + "\n")
    with gr.Blocks(analytics_enabled=False):
        tab = RunsTab(workspace)
    shown = tab._views("diverged", ["bad-events.jsonl"])
    assert shown[tab.list].count("data-run") == 4
    assert ("not finite" in shown[tab.progress], "cannot be overlaid" in shown[tab.plot]) == (True, True)
    for name in ("bad-result.json", "bad-events.jsonl"):
        shown = tab._views(name, [])
        assert ("damaged" in shown[tab.progress], shown[tab.resume]["visible"]) == (True, False)


def test_another_address_needs_a_password(cli, monkeypatch):
    monkeypatch.setenv("LUTHIER_PASSWORD", "")
    status, _, message = cli("ui", "--host", "0.0.0.0")
    assert (status, "LUTHIER_PASSWORD" in message) == (2, True)


def test_runs_do_not_inherit_a_password_from_the_env_file(cli, monkeypatch):
    passwords = []
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if key != "LUTHIER_PASSWORD"})
    monkeypatch.setattr("luthier.web.server.serve", lambda root, host, port, password, _: passwords.append(password))
    Path(".env").write_text("LUTHIER_PASSWORD=sesame\n")
    assert cli("ui")[0] == 0
    with libraries():
        assert (passwords, os.environ["LUTHIER_PASSWORD"]) == (["sesame"], "")


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_time_estimate_counts_what_torch_counts(tiny, method):
    recipe = load_recipe(None, {"model": tiny(num_hidden_layers=8), "method": method})
    model_spec = read_model_spec(recipe.model.replace(attention="eager"))
    skeleton = training_skeleton(resolved(recipe, model_spec), model_spec).to_empty(device="cpu")
    with FlopCounterMode(display=False) as counter:
        skeleton(input_ids=torch.arange(4)[None]).logits.sum().backward()
    assert useful_flops(skeleton, model_spec, [[example(range(5))]]) == pytest.approx(
        counter.get_total_flops(), rel=0.05
    )
