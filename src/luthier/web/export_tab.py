"""The Export tab."""

import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr

from luthier.display import Progress
from luthier.errors import InputError
from luthier.storage import atomic_file
from luthier.web.apart import call_apart
from luthier.web.jobs import BackgroundJob
from luthier.web.markup import AS_TYPED, Update, html, panel
from luthier.web.workspace import EXPORTS, Workspace

FORMS = {
    "gguf": "GGUF file, for Ollama and llama.cpp",
    "merged": "Whole model, for Transformers and vLLM",
    "adapter": "Adapter alone, for PEFT",
    "hub": "Private repository on the Hub",
}
ENCODER_FORMS = {
    "onnx": "ONNX file, for onnxruntime",
    "merged": "Whole model, for sentence-transformers",
    "hub": FORMS["hub"],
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
                self.job = BackgroundJob("Export", "export", self._downloads, about=[self.run])
            with gr.Column(scale=3, min_width=320):
                self.downloads = panel(elem_id="downloads")

    def connect(self, page: Any) -> None:
        def ask_what_applies(form: str) -> tuple[Any, Any]:
            return gr.update(visible=form == "gguf"), gr.update(visible=form == "hub")

        def offer_what_fits(name: str | None, form: str) -> Any:
            forms = FORMS
            with suppress(InputError):
                forms = ENCODER_FORMS if self.workspace.run(name).last_stage.encoder.layers else FORMS
            choices = [(label, each) for each, label in forms.items()]
            return gr.update(choices=choices, value=form if form in forms else next(iter(forms)))

        self.run.change(offer_what_fits, [self.run, self.form], self.form, **AS_TYPED)
        self.form.change(ask_what_applies, self.form, [self.quant, self.repository], **AS_TYPED)
        self.job.connect(page, [self.form, self.quant, self.repository], self._export, self.downloads)

    def _downloads(self) -> Update:
        return {self.downloads: self.list_downloads()}

    def list_downloads(self) -> str:
        files = [path for path in self.folder.glob("*") if path.is_file() and self.workspace.holds(path)]
        files.sort(key=lambda path: -path.stat().st_mtime)
        return str(html().downloads([self.workspace.download(path) for path in files]))

    def _write(self, name: str, form: str, quant: str, repository: str) -> dict[str, Any]:
        weights = str(self.workspace.weights(name))
        if form not in FORMS | ENCODER_FORMS or not str(quant).replace("_", "").isalnum():
            raise InputError("Pick one of the forms above.")
        if form == "hub":
            if not repository:
                raise InputError("Repository", "is empty.", "Name it as owner/name.")
            return call_apart("export", run=weights, to="hub", out=repository)
        out = self.workspace.new_export(f"{Path(name).name}-{quant if form == 'gguf' else form}")
        if form == "gguf":
            report = call_apart("export", run=weights, to=form, quant=quant, out=f"{out}.gguf")
            return report | {"modelfile": str(Path(report["modelfile"]).rename(f"{out}.Modelfile"))}
        report = call_apart("export", run=weights, to=form, out=str(out))
        _zip_up(out)
        return report | {"file": f"{out}.zip"}

    def _export(self, progress: Progress, name: str, form: str, quant: str, repository: str | None) -> str:
        progress(f"Exporting {name} and checking it…")
        try:
            return str(html().exported(name, self._write(name, form, quant, (repository or "").strip())))
        except InputError as error:
            if form == "adapter" and error.key == "export.to":
                raise InputError(error.place, error.cause, f'Pick "{FORMS["merged"]}".') from None
            if form == "hub" and error.place.startswith("--out"):
                raise InputError(error.place.replace("--out", "Repository", 1), error.cause, error.fix) from None
            raise
