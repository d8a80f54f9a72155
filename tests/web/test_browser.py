"""The web page in real Chromium, served by the real command."""

import io
import shutil
import zipfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from helpers import assert_same_weights, free_port, pairs, served, wait_for, workers_of
from playwright.sync_api import expect, sync_playwright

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


def upload(page, name, text):
    file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
    page.locator("#upload input[type=file]").set_input_files(file)


def first_screen_is_simple(page):
    expect(page.get_by_role("button", name="Start", exact=True)).to_be_in_viewport(ratio=1)
    assert 4 <= page.get_by_role("tabpanel").locator(":is(input, textarea, select, button):visible").count() <= 8


def hold_back_the_recalled_draft(page):
    held = []

    def hold_once(route):
        data = route.request.post_data_json["data"]
        if not held and len(data) == 1 and str(data[0]).startswith("# Any key"):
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
    upload(page, "my rows.csv", "id,body,team\n" + "".join(f"1,{row['prompt']},{row['answer']}\n" for row in rows))
    expect(page.locator("#problem-columns")).to_contain_text("Found: id, body, team")
    pick(page, "Answer column", "team")
    expect(page.locator("#preview pre mark").first).to_have_text(f"{HTML}<|im_end|>")
    expect(page.get_by_label("Prompt (detected)")).to_have_value("body")
    expect(page.locator("#estimate")).to_contain_text("GB")
    unfold(page, "More settings", "Batch and schedule", "Recipe as YAML")
    type_in(page, "Steps", "many")
    press(page, "Start")
    expect(page.locator("#problem-batch")).to_contain_text("Steps: should be a valid integer")
    expect(page.get_by_label("Steps", exact=True)).to_have_value("many")


def yaml_and_fields_follow_each_other(page):
    type_in(page, "Steps", "200")
    expect(page.locator("#yaml")).to_contain_text("steps: 200")
    page.locator("#yaml .cm-content").click()
    page.keyboard.press("Control+End")
    page.keyboard.insert_text("\noptimizer: {lr: 0.004, weight_decay: 0.01}")
    page.get_by_label("Epochs").click()
    expect(page.get_by_label("Learning rate")).to_have_value("0.004")
    expect(page.locator("pre.command")).to_have_text(
        "luthier train uploads/my-rows.csv --model tiny --answer team --steps 200 --lr 0.004 "
        "--set optimizer.weight_decay=0.01"
    )


def shows_kathmandu_time(page):
    finish = page.locator("#progress local-time")
    there = datetime.fromtimestamp(int(finish.get_attribute("at")), UTC) + timedelta(hours=5, minutes=45)
    assert finish.evaluate("element => element.shadowRoot.textContent").endswith(f"{there:%H:%M}")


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
        pick(page, "Overlay other runs", "unbroken")
        expect(page.locator("#plot polyline")).to_have_count(2)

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

        page.get_by_role("tab", name="Export").click()
        expect(page.get_by_label("Run to export")).to_have_value(f"runs/{run.path.name}")
        page.get_by_label("Adapter alone").check()
        page.locator("#export").click()
        with page.expect_download() as download:
            page.locator("a.download").click()
        zipfile.ZipFile(io.BytesIO(download.value.path().read_bytes())).extractall("downloaded")
    assert_same_weights(next(Path("downloaded").iterdir()), run.output)
    assert page.evaluate("window.ran") is None
    assert [url for url in page.asked if not url.removeprefix("blob:").startswith((address, "data:"))] == []
