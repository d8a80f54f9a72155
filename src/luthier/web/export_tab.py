"""The Export tab."""

import os
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr

from luthier.errors import InputError
from luthier.storage import atomic_file, numbered
from luthier.web.commands import call_apart
from luthier.web.guard import DOWNLOADS
from luthier.web.markup import AS_TYPED, Update, explain, html, panel
from luthier.web.workspace import EXPORTS, Workspace

FORMS = {
    "gguf": "GGUF file, for Ollama and llama.cpp",
    "merged": "Whole model, for Transformers and vLLM",
    "adapter": "Adapter alone, for PEFT",
    "hub": "Private repository on the Hub",
}


def _zip_up(folder: Path) -> None:
    """Replace a folder by a zip file. Weights hardly compress, so they are only stored."""
    with atomic_file(folder.with_name(f"{folder.name}.zip")) as staging, zipfile.ZipFile(staging, "w") as packed:
        for path in sorted(folder.rglob("*")):
            packed.write(path, path.relative_to(folder.parent))
    shutil.rmtree(folder)


class ExportTab:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.folder = workspace, workspace.root / EXPORTS
        quants = ["Q8_0", "F16", "Q4_0", *(["Q4_K_M", "Q5_K_M"] if shutil.which("llama-quantize") else [])]
        with gr.Row():
            with gr.Column(scale=2, min_width=320):
                self.run = gr.Dropdown([], value=None, label="Run to export", filterable=False, interactive=True)
                choices = [(label, name) for name, label in FORMS.items()]
                self.form = gr.Radio(choices, value="gguf", label="Export as", elem_id="forms")
                self.quant = gr.Dropdown(quants, label="Number format", filterable=False, interactive=True)
                self.repository = gr.Textbox(label="Repository", placeholder="owner/name", visible=False)
                self.export = gr.Button("Export", variant="primary", size="lg", elem_id="export")
                self.report = panel(elem_id="export-report")
            with gr.Column(scale=3, min_width=320):
                self.downloads = panel(elem_id="downloads")

    def connect(self) -> None:
        def ask_what_applies(form: str) -> tuple[Any, Any]:
            return gr.update(visible=form == "gguf"), gr.update(visible=form == "hub")

        self.form.change(ask_what_applies, self.form, [self.quant, self.repository], **AS_TYPED)
        inputs = [self.run, self.form, self.quant, self.repository]
        self.export.click(self._export, inputs, {self.export, self.report, self.downloads}, **AS_TYPED)

    def list_downloads(self) -> str:
        files = [path for path in self.folder.glob("*") if path.is_file() and self.workspace.holds(path)]
        files.sort(key=lambda path: -path.stat().st_mtime)
        links = [(path.name, DOWNLOADS[1:] + quote(path.name), path.stat().st_size) for path in files]
        return str(html().downloads(links))

    def _free_name(self, stem: str) -> Path:
        endings = ("", ".zip", ".gguf")
        return self.folder / next(
            name for name in numbered(stem) if not any(os.path.lexists(self.folder / (name + end)) for end in endings)
        )

    def _write(self, name: str, form: str, quant: str, repository: str) -> dict[str, Any]:
        weights = str(self.workspace.weights(name))
        if form not in FORMS or not str(quant).replace("_", "").isalnum():
            raise InputError("Pick one of the forms above.")
        if form == "hub":
            return call_apart("export", run=weights, to="hub", out=(repository or "").strip())
        out = self._free_name(f"{Path(name).name.lstrip('.') or 'run'}-{quant if form == 'gguf' else form}")
        if form == "gguf":
            return call_apart("export", run=weights, to=form, quant=quant, out=f"{out}.gguf")
        report = call_apart("export", run=weights, to=form, out=str(out))
        _zip_up(out)
        return report | {"file": f"{out}.zip"}

    def _export(self, name: str, form: str, quant: str, repository: str) -> Iterator[Update]:
        yield {self.export: gr.update(interactive=False), self.report: html().busy("Exporting and checking…")}
        try:
            report = html().exported(self._write(name, form, quant, repository))
        except Exception as error:
            if form == "adapter" and isinstance(error, InputError) and error.key == "export.to":
                error = InputError(error.place, error.cause, f'Pick "{FORMS["merged"]}".')
            report = html().problem(explain(error))
        yield {self.export: gr.update(interactive=True), self.report: report, self.downloads: self.list_downloads()}
