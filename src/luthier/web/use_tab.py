"""The Put to work tab: a file with predictions, and the server."""

import atexit
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import gradio as gr

from luthier.data.writers import WRITERS
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.generation.prompting import FILE_NAME
from luthier.network import listen
from luthier.storage import read_json
from luthier.web import models
from luthier.web.apart import call_apart, last_line
from luthier.web.correcting import Corrections, answer_column, known_answers
from luthier.web.fields import ENCODING
from luthier.web.jobs import SECONDS_BETWEEN_LOOKS, BackgroundJob
from luthier.web.live import follow
from luthier.web.markup import AS_TYPED, QUIETLY, Update, error_html, html, panel, upload_box
from luthier.web.workspace import Workspace

API_KEY, SECONDS_TO_END = "LUTHIER_API_KEY", 10
PROBABILITIES = "Add the probability of each label or tag"


class ModelServer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.is_up, self.name, self.port = False, "", 0
        atexit.register(self.stop)

    def start(self, target: Path, port: int) -> None:
        """Return once it answers."""
        self.stop()
        try:
            listen("127.0.0.1", port).close()  # Or another program's answer could pass for the server's.
        except InputError as error:
            raise InputError(cause=error.cause, fix="Pick another port.") from None
        self.name, self.port = target.name, port
        command = [sys.executable, "-u", "-P", "-m", "luthier", "serve", str(target), f"--port={port}"]
        with tempfile.TemporaryFile() as printed:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=printed, stderr=printed)
            self._process = process
            while process.poll() is None:
                with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health"):
                    self.is_up = True
                    return
                time.sleep(0.2)
            raise RunError(last_line(printed) or "The server was killed, perhaps for its memory.")

    def failure(self) -> str | None:
        """Once, if it has ended by itself."""
        if not (self.is_up and self._process and self._process.poll() is not None):
            return None
        self.is_up = False
        return f"The server has ended. Its status was {self._process.returncode}."

    def stop(self) -> None:
        process, self._process, self.is_up = self._process, None, False
        if process:
            process.terminate()
            try:
                process.wait(SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                process.kill()

    def snippets(self) -> dict[str, str]:
        address, has_key = f"http://127.0.0.1:{self.port}/v1", bool(os.environ.get(API_KEY, "").strip())
        messages = [{"role": "user", "content": "Hello"}]
        body = shlex.quote(json.dumps({"model": self.name, "messages": messages}))
        header = f' -H "Authorization: Bearer ${API_KEY}"' if has_key else ""
        key = f"os.environ[{API_KEY!r}]" if has_key else "'none'"
        python = [
            *(["import os"] if has_key else []),
            "from openai import OpenAI",
            f"client = OpenAI(base_url={address!r}, api_key={key})",
            f"reply = client.chat.completions.create(model={self.name!r}, messages={messages!r})",
            "print(reply.choices[0].message.content)",
        ]
        curl = f"curl {address}/chat/completions{header} -d {body}"
        return {"From a terminal": curl, "From Python": "\n".join(python)}


class UseTab:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.server = workspace, ModelServer()
        self.run = gr.Dropdown([], value=None, label="Run to use", filterable=False, interactive=True)
        with gr.Row(elem_id="use"):
            with gr.Column(scale=3, min_width=320):
                promise = "Every row comes back with its prediction, the least sure first."
                panel(html().section("Answer a file", promise))
                self.upload = upload_box("Rows to answer", workspace.upload_mb, "rows-upload")
                self.problem = panel(elem_id="problem-rows")
                with gr.Row():
                    self.file = gr.Dropdown([], value=None, label="File to answer", allow_custom_value=True, scale=2)
                    self.column = gr.Textbox(label="Its prompt column", placeholder="as in training")
                    self.encoding = gr.Textbox(label=ENCODING.label, placeholder=ENCODING.hint, min_width=120)
                self.probabilities = gr.Checkbox(False, label=PROBABILITIES, container=False)
                self.predicting = BackgroundJob("Predict", "predict", about=[self.run])
                self.corrections = Corrections(workspace, self.run, "predict-report")
            with gr.Column(scale=2, min_width=320):
                panel(html().section("Serve it", "OpenAI's API, for programs on the machine that Luthier runs on."))
                self.port = gr.Textbox("8000", label="Port")
                self.serving = BackgroundJob("Start the server", "serve", self._state)
                self.stop = gr.Button("Stop the server", variant="stop", size="lg", visible=False)

    def connect(self, page: Any) -> None:
        self.upload.upload(self._take, self.upload, {self.upload, self.file, self.problem}, **QUIETLY)
        self.file.change(None, None, self.encoding, js="() => ''")  # It was named for the last file.
        self.predicting.connect(page, [self.file, self.column, self.encoding, self.probabilities], self._predict)
        self.corrections.connect(page)
        page.load(lambda: str(self.server.port) if self.server.is_up else gr.skip(), None, self.port, **AS_TYPED)
        self.server_views = self.serving.connect(page, [self.run, self.port], self._serve, self.stop)
        self.stop.click(self._stop, None, self.server_views, **AS_TYPED)

    def list_files(self) -> Any:
        return gr.update(choices=self.workspace.files()[0])

    def _take(self, uploaded: str) -> Update:
        try:
            name = self.workspace.add_upload(Path(uploaded))
        except (InputError, OSError) as error:
            return {self.upload: None, self.problem: error_html(error)}
        finally:
            Path(uploaded).unlink()
        return {self.upload: None, self.problem: "", self.file: self.list_files() | {"value": name}}

    def _predict(
        self,
        progress: Progress,
        name: str,
        file: str | None,
        column: str | None,
        encoding: str | None,
        probabilities: bool,
    ) -> str:
        weights, source = self.workspace.weights(name), self.workspace.file(file, "File to answer")
        suffix = source.suffix.lower() if source.suffix.lower() in WRITERS else ".csv"
        out = self.workspace.new_export(f"{Path(name).name}-{source.name.partition('.')[0]}-predictions", [suffix])
        hidden, out = out.with_name(f".{out.name}{suffix}"), out.with_name(out.name + suffix)
        for earlier in (hidden, hidden.with_name(f"{hidden.name}.unfinished")):
            earlier.unlink(missing_ok=True)
        models.release_memory()
        arguments = {"target": str(weights), "data": str(source), "out": str(hidden), "probabilities": probabilities}
        try:
            prompt = (column or "").strip() or None
            overrides = {ENCODING.path: (encoding or "").strip() or None}
            report = call_apart("predict", progress, **arguments, prompt=prompt, set=overrides, least_sure_first=True)
        except InputError as error:
            said = str(error).replace("--prompt", '"Its prompt column"')
            raise InputError(said.replace("--probabilities", f'"{PROBABILITIES}"')) from None
        hidden.rename(out)
        rows = report["least_sure"]
        run, pictures = self.workspace.run(name), read_json(weights / FILE_NAME)["columns"].get("pictures", [])
        asked = [{key: row.get(key) for key in report["prompt_columns"] if key not in pictures} for row in rows]
        can_correct = answer_column(run) and report["prompt_columns"] == follow(run).plan["prompt_columns"]
        shown = list(zip(rows, asked, models.thumbnails(source, rows, pictures), strict=True))
        names = known_answers(run.result) if can_correct and run.status == "done" else None
        return str(html().predicted(name, report, shown, self.workspace.download(out), names))

    def _serve(self, progress: Progress, name: str, port: str | None) -> str:
        run, weights, port = self.workspace.run(name), self.workspace.weights(name), (port or "").strip()
        if not (port.isdecimal() and 0 < int(port) < 65536):
            raise InputError("Port", "should be a number from 1 to 65535.")
        progress(f"Loading {name}…")
        models.release_memory()
        self.server.start(run.path if weights == run.output else weights, int(port))
        return str(html().serving(name, self.server.snippets()))

    def _state(self) -> Update:
        if failure := self.server.failure():
            self.serving.shown = {"[]": html().problem(failure)}
        is_up = self.server.is_up
        start = gr.update(visible=not is_up, interactive=not self.serving.is_busy)
        watching = gr.Timer(SECONDS_BETWEEN_LOOKS if self.serving.is_busy else 3, active=is_up or self.serving.is_busy)
        shown = {self.serving.view: self.serving.shown.get("[]", ""), self.serving.timer: watching}
        return shown | {self.stop: gr.update(visible=is_up), self.serving.button: start}

    def _stop(self) -> Update:
        self.server.stop()
        self.serving.shown = {}
        return self.serving.look()
