"""The web page in real Chromium, served by the real command."""

import csv
import io
import json
import re
import shlex
import shutil
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pytest
from helpers import assert_same_weights, free_port, pairs, served, topic_rows, wait_for, workers_of, write_jsonl
from playwright.sync_api import expect, sync_playwright
from tiny_vision import as_bytes, coloured_folder, picture

import luthier
from luthier.runs.run import find_runs

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
HTML = "<img src=x onerror=window.ran=1><b>${window.ran=1}{{7*7}}</b>"
PATIENCE_MS = 90_000

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


@pytest.fixture
def workspace(tmp_path, tiny):
    shutil.copytree(tiny(), tmp_path / "workspace" / "tiny")
    yield tmp_path / "workspace"
    for run in find_runs(tmp_path / "workspace"):
        for worker in workers_of(run):
            worker.kill()


@pytest.fixture
def page():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1366, "height": 768}, timezone_id="Asia/Kathmandu", locale="en-GB")
        page.set_default_timeout(PATIENCE_MS)
        page.asked = []
        page.on("request", lambda request: page.asked.append(request.url))
        yield page
        browser.close()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def unfold(page, *titles):
    for title in titles:
        page.locator("button.label-wrap", has_text=title).click()


def type_in(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def pick(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option, exact=True).click()


def upload(page, name, text, box="#upload", encoding="utf-8"):
    file = {"name": name, "mimeType": "text/plain", "buffer": text.encode(encoding)}
    page.locator(f"{box} input[type=file]").set_input_files(file)


def first_screen_is_simple(page):
    expect(page.get_by_role("button", name="Start", exact=True)).to_be_in_viewport(ratio=1)
    assert 4 <= page.get_by_role("tabpanel").locator(":is(input, textarea, select, button):visible").count() <= 8


def hold_back_the_recalled_draft(page):
    held = []

    def hold_once(route):
        data = route.request.post_data_json["data"]
        if not held and len(data) == 2 and str(data[0]).startswith("# Any key"):
            held.append(route)
        else:
            route.continue_()

    page.route("**/queue/join*", hold_once)
    return held


def an_early_edit_outlasts_the_recalled_draft(page, held):
    wait_for(lambda: page.wait_for_timeout(50) or held)
    type_in(page, "Model", "tiny")
    page.wait_for_function("sessionStorage.getItem('luthier-recipe')?.includes('tiny')")
    held[0].continue_()
    page.unroute("**/queue/join*")


def bad_input_is_explained_in_place(page):
    upload(page, "broken.jsonl", '{"prompt": "a", "answer": "b"}\n{"prompt": oops}\n')
    expect(page.locator("#problem-data")).to_contain_text("uploads/broken.jsonl, line 2")
    type_in(page, "Data", "../pairs.jsonl")
    expect(page.locator("#problem-data")).to_contain_text("outside the workspace")
    rows = [{"prompt": HTML, "answer": HTML}, *pairs(39)]
    upload(page, "my rows.csv", "desk,body,team\n" + "".join(f"1,{row['prompt']},{row['answer']}\n" for row in rows))
    expect(page.locator("#problem-columns")).to_contain_text("Found: desk, body, team")
    pick(page, "Answer column", "team")
    expect(page.locator("#preview pre mark").first).to_have_text(f"{HTML}<|im_end|>")
    expect(page.get_by_label("Prompt (detected)")).to_have_value("body")
    expect(page.locator("#estimate")).to_contain_text("GB")
    assert page.locator("#form :is(input, textarea, select, button):visible").count() <= 8
    choices_outlast_a_reload_and_a_second_upload(page)
    unfold(page, "More settings", "Batch and schedule", "Recipe as YAML")
    type_in(page, "Steps", "many")
    press(page, "Start")
    expect(page.locator("#problem-batch")).to_contain_text("Steps: should be a valid integer")
    expect(page.get_by_label("Steps", exact=True)).to_have_value("many")
    upload(page, "my rows.csv", Path("workspace/uploads/my-rows.csv").read_text())
    expect(page.locator("#upload input[type=file]")).to_be_attached()
    expect(page.locator("#problem-batch")).to_contain_text("Steps: should be a valid integer")


def yaml_and_fields_follow_each_other(page):
    type_in(page, "Steps", "200")
    expect(page.locator("#yaml")).to_contain_text("steps: 200")
    held = []
    page.route("**/queue/join*", lambda route: held.append(route), times=1)
    page.get_by_label("Batch size").fill("4")  # The reply to this edit comes while the YAML is being typed in.
    page.locator("#yaml .cm-content").click()
    wait_for(lambda: page.wait_for_timeout(50) or held)
    page.keyboard.press("Control+End")
    page.keyboard.insert_text("\noptimizer: {lr: 0.004,")
    held[0].continue_()
    expect(page.locator("#preview")).to_contain_text(re.compile(r"--batch-size 4|No preview yet"))
    page.keyboard.insert_text(" weight_decay: 0.01}")
    page.get_by_label("Epochs").click()
    expect(page.get_by_label("Learning rate")).to_have_value("0.004")
    expect(page.locator("pre.command")).to_have_text(
        "luthier train uploads/my-rows.csv --model tiny --answer team --steps 200 --batch-size 4 --lr 0.004 "
        "--set optimizer.weight_decay=0.01"
    )


def shows_kathmandu_time(page):
    finish = page.locator("#progress local-time")
    there = datetime.fromtimestamp(int(finish.get_attribute("at")), UTC) + timedelta(hours=5, minutes=45)
    assert finish.evaluate("element => element.shadowRoot.textContent").endswith(f"{there:%H:%M}")


def choices_outlast_a_reload_and_a_second_upload(page):
    text = Path("workspace/uploads/my-rows.csv").read_text()
    pick(page, "Template", "alpaca")
    expect(page.locator("pre.command")).to_contain_text("--template alpaca")
    page.reload()
    upload(page, "my rows.csv", text + "1,what is more,red\n")
    expect(page.locator("pre.command")).to_contain_text("my-rows-2.csv --model tiny --answer team --template alpaca")
    expect(page.get_by_label("Answer column")).to_have_value("team")
    expect(page.get_by_label("Template", exact=True)).to_have_value("alpaca")
    upload(page, "huge.csv", "a" * (2**20 + 1))
    expect(page.locator("#form .too-large")).to_contain_text("huge.csv: is over the limit of 1 MB")
    upload(page, "torn.jsonl", '{"prompt": oops}\n')
    expect(page.locator("#problem-upload")).to_contain_text("uploads/torn.jsonl, line 1")
    expect(page.get_by_label("Template", exact=True)).to_have_value("alpaca")
    upload(page, "other.csv", text)
    expect(page.locator("#problem-upload")).to_contain_text("Reset for the new data: Template.")
    expect(page.locator("pre.command")).to_have_text("luthier train uploads/other.csv --model tiny --answer team")
    expect(page.get_by_label("Template", exact=True)).to_have_value("Model's own")
    expect(page.locator(".too-large")).to_have_count(0)
    type_in(page, "Data", "uploads/my-rows.csv")
    expect(page.locator("pre.command")).to_contain_text("my-rows.csv")


def an_overlay_is_kept_and_compared(page, run):
    pick(page, "Overlay other runs", "unbroken")
    expect(page.locator("#plot polyline")).to_have_count(2)
    page.reload()
    expect(page.locator("#side-by-side td:first-child")).to_have_text([run.path.name, "unbroken"])
    page.locator("button.run", has_text="unbroken").click()
    expect(page.locator("#side-by-side td:first-child")).to_have_text(["unbroken", run.path.name])
    page.locator("#compare").click()
    expect(page.locator("#compare-report")).to_contain_text("These rows do not tell")
    page.locator(f"button.run[data-run='runs/{run.path.name}']").click()
    expect(page.locator("#progress h2")).to_have_text(run.path.name)
    page.locator("button.run", has_text="done").filter(has_text="step 3/3").click()
    expect(page.locator("#compare-report")).to_be_hidden()
    page.locator(f"button.run[data-run='runs/{run.path.name}']").click()
    expect(page.locator("#progress h2")).to_have_text(run.path.name)


def the_message_that_was_sent_is_answered(page):
    for message in ("first", "second"):
        page.get_by_label("Message").fill(message)
        page.keyboard.press("Enter")
        expect(page.get_by_label("Message")).to_have_value("")
    page.get_by_label("Message").fill("a draft")
    expect(page.locator("p.message")).to_have_text([HTML, "first", "second"])
    expect(page.locator("[data-replying]")).to_have_count(0)
    expect(page.get_by_label("Message")).to_have_value("a draft")


def the_report_is_one_click_away(page):
    with page.expect_popup() as report:
        page.get_by_role("link", name="Open the report").click()
    expect(report.value.locator("body")).to_contain_text("Status: done")
    report.value.close()


def guards_hold(address, workspace):
    (workspace / "notes.txt").write_text("private")
    with httpx.Client(base_url=address, trust_env=False) as client:
        for path in ("notes.txt", workspace / "notes.txt", "exports/%2E%2E/notes.txt", f"{address}/config"):
            assert client.get(f"/gradio_api/file={path}").status_code == 403
        assert client.get("/config", headers={"Host": "elsewhere.test"}).status_code == 403
        assert client.post("/gradio_api/queue/join", headers={"Origin": "http://elsewhere.test"}).status_code == 403
        assert client.post("/gradio_api/upload", files={"files": ("big.txt", b"a" * (2**20 + 1))}).status_code == 413
        assert client.get("/config").json()["analytics_enabled"] is False


def test_from_a_file_to_a_download(page, workspace, train):
    port, progress = free_port(), page.locator("#progress")
    address = f"http://127.0.0.1:{port}"
    with served(workspace, port):
        held = hold_back_the_recalled_draft(page)
        page.goto(address)
        first_screen_is_simple(page)
        an_early_edit_outlasts_the_recalled_draft(page, held)
        bad_input_is_explained_in_place(page)
        yaml_and_fields_follow_each_other(page)
        press(page, "Start")
        wait_for(lambda: any(each.events("step") for each in find_runs(workspace)))
        (run,) = find_runs(workspace)
        (worker,) = workers_of(run)
        worker.suspend()  # The run then stays in its middle for as long as the test needs.
        expect(progress).to_contain_text("of 200 · Training")
        shows_kathmandu_time(page)
        page.get_by_role("tab", name="New run").click()
        type_in(page, "Steps", "3")
        press(page, "Start")
        expect(progress).to_contain_text("Waiting for its turn")
        page.locator("button.run", has_text="running").click()
        expect(progress).to_contain_text("of 200 · Training")
        page.wait_for_url(f"**{run.path.name}")
        page.reload()
        expect(progress).to_contain_text("of 200 · Training")
        guards_hold(address, workspace)

    with served(workspace, port, LUTHIER_PASSWORD="open sesame"):
        assert httpx.get(f"{address}/config", trust_env=False).status_code == 401
        page.goto(page.url)
        page.get_by_label("username").fill("me")
        type_in(page, "password", "open sesame")
        expect(progress).to_contain_text("of 200 · Training")
        press(page, "Stop")
        expect(progress).to_contain_text("Stopping at the next step")
        worker.resume()
        press(page, "Resume")
        from_terminal = train(run.recipe, out=workspace / "unbroken", steps=None, batch_size=None, eval_rows=None)
        expect(progress).to_contain_text("It is unclear whether training helped")
        expect(page.locator("#outcome")).to_contain_text(f"{run.result['after']['loss']:.3f}")
        assert len(run.events("stopped")) == 1
        assert_same_weights(run.output, from_terminal.output)
        expect(page.locator("button.run", has_text="done")).to_have_count(3)
        an_overlay_is_kept_and_compared(page, run)
        the_report_is_one_click_away(page)

        page.get_by_role("tab", name="New run").click()
        expect(page.get_by_label("Data", exact=True)).to_have_value("uploads/my-rows.csv")

        page.get_by_role("tab", name="Try it").click()
        expect(page.get_by_label("Run", exact=True)).to_have_value(f"runs/{run.path.name}")
        page.get_by_label("Message").fill(HTML)
        press(page, "Send")
        expect(page.locator("p.message")).to_have_text(HTML)
        expect(page.locator(".reply.tuned")).to_have_text(luthier.chat(run, HTML))
        expect(page.locator(".reply.base")).to_contain_text(
            luthier.chat(workspace / "tiny", HTML, max_new_tokens=16)[:8]
        )

        the_message_that_was_sent_is_answered(page)

        page.get_by_role("tab", name="Runs").click()
        page.locator("button.run", has_text="unbroken").click()
        expect(page.locator("#progress h2")).to_have_text("unbroken")
        page.get_by_role("tab", name="Try it").click()
        expect(page.get_by_label("Run", exact=True)).to_have_value("unbroken")
        expect(page.locator("p.message")).to_have_count(0)
        page.get_by_role("tab", name="Export").click()
        expect(page.get_by_label("Run to export")).to_have_value("unbroken")
        pick(page, "Run to export", f"runs/{run.path.name}")
        page.wait_for_url(f"**{run.path.name}")
        page.get_by_label("Private repository").check()
        page.locator("#export").click()
        expect(page.locator("#export-report")).to_contain_text("Repository: is empty")
        expect(page.get_by_label("Run to export")).to_have_value(f"runs/{run.path.name}")
        page.get_by_label("Adapter alone").check()
        page.locator("#export").click()
        expect(page.locator("#export-report")).to_contain_text("Exporting")
        page.reload()
        expect(page.locator("#progress h2")).to_be_visible()  # A reload returns to the run in the address.
        page.get_by_role("tab", name="Export").click()
        expect(page.locator("#export-report")).to_contain_text("Exported")
        with page.expect_download() as download:
            page.locator("#downloads a").click()
        zipfile.ZipFile(io.BytesIO(download.value.path().read_bytes())).extractall("downloaded")
    assert_same_weights(next(Path("downloaded").iterdir()), run.output)
    assert page.evaluate("window.ran") is None
    assert [url for url in page.asked if not url.removeprefix("blob:").startswith((address, "data:"))] == []


def pasted_text_is_the_data_and_outlasts_a_reload(page):
    rows = [{"prompt": f"what is {n}", "chosen": "blue sky", "rejected": "red"} for n in range(8)]
    type_in(page, "Model", "tiny")
    unfold(page, "Paste text instead")
    page.get_by_label("Rows", exact=True).fill(json.dumps(rows[:7]))
    page.wait_for_function("sessionStorage.getItem('luthier-pasted')")
    page.reload()
    expect(page.locator("#preview")).to_contain_text("7 read")
    pick(page, "Learn from", "Better and worse answers (DPO)")
    expect(page.locator("#preview")).to_contain_text("7 pairs")
    page.get_by_label("Rows", exact=True).fill(json.dumps(rows))
    press(page, "Start")
    expect(page.locator("#plot h3")).to_have_text(["Preference accuracy", "Margin", "Loss"])
    (run,) = (each for each in find_runs("workspace") if each.recipe.objective == "dpo")
    assert run.events("plan")[0]["rows"] == 8


def a_file_comes_back_least_sure_first(page, run):
    texts = ["what is 3", HTML, "the sky is naïve", "=1+1"]
    table = "id;prompt\n" + "".join(f"{n};{text}\n" for n, text in enumerate(texts))
    upload(page, "new.csv", table, "#rows-upload", "cp1252")
    expect(page.get_by_label("File to answer")).to_have_value("uploads/new.csv")
    page.locator("#predict").click()
    expect(page.locator("#predict-report")).to_contain_text('the right one with "Text encoding"')
    with page.expect_download() as download:
        page.locator("#predict-report a").click()
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text(encoding="cp1252")), delimiter=";"))
    expected = sorted(enumerate(luthier.load(run).predict(texts)), key=lambda pair: pair[1]["confidence"])
    assert [(int(row["id"]), row["prediction"]) for row in rows] == [(n, each["prediction"]) for n, each in expected]
    (encoding := page.locator("#use").get_by_label("Text encoding")).fill("cp1251")
    page.locator("#predict").click()
    expect(page.locator("#predict-report")).to_contain_text("naпve")
    upload(page, "next.csv", table, "#rows-upload")
    expect(encoding).to_have_value("")


def the_server_answers_its_snippet_and_is_missed(page):
    type_in(page, "Port", str(free_port()))
    page.locator("#serve").click()
    _, address, _, body = shlex.split(page.locator("#serve-report pre").first.inner_text())
    assert httpx.post(address, content=body, trust_env=False, timeout=60).json()["model"] == "sorter"
    (server,) = (each for each in psutil.Process().children(recursive=True) if "serve" in each.cmdline())
    server.kill()
    expect(page.locator("#serve-report")).to_contain_text("The server has ended")
    expect(page.locator("#serve")).to_be_visible()
    with pytest.raises(httpx.ConnectError):
        httpx.post(address, content=body, trust_env=False)


def rows_from_a_document_are_read_and_then_trained(page, workspace):
    """A random model writes no row that is kept, so the one that it is taken to have written is put in its cache."""
    page.get_by_role("tab", name="From documents").click()
    upload(page, "notes.txt", "The shop sells rye bread and opens at 7 on every weekday.", "#documents-upload")
    expect(page.get_by_role("tabpanel").get_by_text("uploads/notes.txt")).to_be_visible()
    type_in(page, "Model that writes", "tiny")
    page.locator("#synthesize").click()
    expect(page.locator("#synthesize-report")).to_contain_text("no row that can be kept")
    (journal,) = (workspace.parent / "cache").glob("answers/*/*.jsonl")
    record = [*json.loads(journal.read_text())[:2], f"The question: What is sold? {HTML}\nThe answer: Rye bread.", True]
    journal.write_text(json.dumps(record) + "\n")
    page.locator("#synthesize").click()
    expect(page.get_by_label("Question 1")).to_have_value(f"What is sold? {HTML}")
    page.get_by_label("Answer 1", exact=True).fill("Rye bread, at 7.")
    press(page, "Train on these rows")
    expect(page.locator("#preview pre mark")).to_have_text(["Rye bread, at 7.<|im_end|>"])
    expect(page.get_by_label("Learn from")).to_have_value("The answers (SFT)")


def the_slider_shows_what_is_accepted(page, run):
    *_, (least, share, right) = run.result["task"]["by_threshold"]
    page.get_by_label("Least confidence").press("End")
    expect(page.locator(".accept output")).to_contain_text(
        f"{least:.0%}: that is {share:.0%} of the rows, and {right:.1%}"
    )


def a_correction_is_trained_on_and_compared(page, run, wrong, label):
    before = Path(run.recipe.data.sources[0].path).read_text()
    box = page.locator("#mend tr", has_text=wrong).locator("input")
    box.fill(label + label[-1])
    page.locator("#mend-train").click()
    expect(page.locator("#mend-train-report")).to_contain_text(f"Did you mean {label}?")
    box.fill(label.upper())
    page.locator("#mend-train").click()
    expect(page.locator("#mend-train-report")).to_contain_text("These rows do not tell")
    corrected = list(map(json.loads, Path("workspace/uploads/topics-corrected.jsonl").read_text().splitlines()))
    assert corrected == topic_rows(120) and Path(run.recipe.data.sources[0].path).read_text() == before


def an_encoder_answers_with_its_confidence(page, run):
    (due,) = luthier.load(run).predict(["Owl Hen Crow"])
    page.get_by_role("tab", name="Try it").click()
    expect(page.get_by_text("Reply settings")).to_be_hidden()
    page.get_by_placeholder("Write a message").fill("Owl Hen Crow")
    press(page, "Send")
    expect(page.locator(".reply.tuned")).to_have_text(f"{due['prediction']} (confidence {due['confidence']:.0%})")


def pictures_are_data_like_any_other(page):
    page.get_by_role("tab", name="New run").click()
    type_in(page, "Model", "seeing")
    page.locator("#upload input[type=file]").set_input_files(shutil.make_archive("colours", "zip", "colours"))
    expect(page.locator("#preview img")).to_have_count(3)
    expect(page.get_by_label("Task (detected)")).to_have_value("labels")
    page.get_by_role("tab", name="Try it").click()
    pick(page, "Run", "looker")
    with page.expect_file_chooser() as chooser:
        press(page, "Add a picture")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": as_bytes(picture(99, colour="red"))})
    expect(page.locator("#attached img")).to_be_visible()
    press(page, "Send")
    expect(page.locator("p.message img")).to_be_visible()
    expect(page.locator(".reply.tuned")).to_have_text("red")
    page.get_by_role("tab", name="Put to work").click()
    expect(page.get_by_label("Run to use")).to_have_value("looker")
    expect(page.locator("#predict-report")).to_be_hidden()
    type_in(page, "File to answer", "uploads/colours.zip")
    page.locator("#predict").click()
    expect(page.locator("#predict-report img")).to_have_count(10)


def test_corrections_charts_and_pictures(page, workspace, train, encoder, seeing):
    rows, options = topic_rows(120), {"model": shutil.copytree(encoder(), workspace / "encoder"), "lr": 2e-3}
    spoilt = [rows[0] | {"label": next(each["label"] for each in rows if each["label"] != rows[0]["label"])}, *rows[1:]]
    options |= {"epochs": 4, "eval_rows": 30}
    run = luthier.train(write_jsonl(workspace / "topics.jsonl", spoilt), out=workspace / "sorter", **options)
    for task in ("tags", "regression"):
        luthier.train(topic_rows(120, task), out=workspace / task, **options)
    options = {"method": "full", "lr": 3e-3, "steps": 90, "set": {"model.picture_size": 32}, "batch_size": None}
    model = shutil.copytree(seeing(), workspace / "seeing")
    train(coloured_folder("colours", 8), model=model, out=workspace / "looker", **options)
    with served(workspace, port := free_port()):
        page.goto(f"http://127.0.0.1:{port}/?run=regression")
        expect(page.locator("#outcome svg circle")).to_have_count(30)
        page.locator("button.run", has_text="tags").click()
        expect(page.locator("#outcome h3")).to_contain_text(["F1 of the commonest tags"])
        page.locator("button.run", has_text="sorter").click()
        expect(page.locator("#progress h2")).to_have_text("sorter")
        the_slider_shows_what_is_accepted(page, run)
        a_correction_is_trained_on_and_compared(page, run, rows[0]["text"], rows[0]["label"])
        an_encoder_answers_with_its_confidence(page, run)
        pictures_are_data_like_any_other(page)


def test_preferences_predictions_the_server_and_documents(page, workspace, train, monkeypatch):
    monkeypatch.setenv("LUTHIER_CACHE", str(workspace.parent / "cache"))
    run = train(steps=20, lr=0.01, eval_rows=12, out=workspace / "sorter")
    train(objective="grpo", reward="regex:e", samples=4, max_new_tokens=6, steps=2, out=workspace / "sampled")
    with served(workspace, port := free_port()):
        page.goto(f"http://127.0.0.1:{port}")
        pasted_text_is_the_data_and_outlasts_a_reload(page)
        page.locator("button.run", has_text="sampled").click()
        expect(page.locator("#plot h3")).to_have_text(["Reward", "Tokens in an answer", "The latest samples"])
        page.locator("button.run", has_text="sorter").click()
        expect(page.locator("#progress p").first).to_contain_text(run.result["verdict"]["reasons"][0].partition(";")[0])
        expect(page.locator("#details h3")).to_contain_text(["Accuracy", "Confusions", "forgotten", "Rows to check"])
        expect(page.locator(".bars .track")).to_have_count(2 + len(run.result["baselines"]))
        page.get_by_role("tab", name="Put to work").click()
        a_file_comes_back_least_sure_first(page, run)
        the_server_answers_its_snippet_and_is_missed(page)
        rows_from_a_document_are_read_and_then_trained(page, workspace)
    assert page.evaluate("window.ran") is None
