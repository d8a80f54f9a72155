"""The From documents tab: make questions and answers, and read them before training."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import gradio as gr

from luthier.data.readers.data_file import data_suffix
from luthier.data.readers.documents import DOCUMENTS
from luthier.data.rows import json_text
from luthier.display import Progress
from luthier.errors import InputError
from luthier.recipe.loading import load_recipe
from luthier.storage import numbered
from luthier.web import models
from luthier.web.apart import call_apart
from luthier.web.jobs import BackgroundJob
from luthier.web.markup import QUIETLY, Update, error_html, html, panel, upload_box
from luthier.web.workspace import UPLOADS, Workspace, require_confined

TEACHERS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "Qwen/Qwen3-4B-Instruct-2507"]
ROWS_SHOWN = 300
READ_EDITS = """() => JSON.stringify(Object.fromEntries([...document.querySelectorAll('.made')].flatMap((row, at) => {
  const boxes = [...row.querySelectorAll('textarea')];
  if (!row.querySelector('input').checked) return [[at, null]];
  return boxes.some((box) => box.value !== box.defaultValue) ? [[at, boxes.map((box) => box.value)]] : [];
})))"""


class DocumentsTab:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.made = workspace, ""
        with gr.Row():
            with gr.Column(scale=2, min_width=320):
                kinds = "PDF, Word, HTML, Markdown or text"
                self.upload = upload_box(kinds, workspace.upload_mb, "documents-upload", file_count="multiple")
                self.problem = panel(elem_id="problem-documents")
                self.files = gr.Dropdown([], value=[], label="Documents", multiselect=True, allow_custom_value=True)
                self.teacher = gr.Dropdown(
                    TEACHERS, label="Model that writes", allow_custom_value=True, interactive=True
                )
                self.about = gr.Textbox(label="What they are about", placeholder="a name for the questions to use")
                self.job = BackgroundJob("Make rows", "synthesize", self._made)
                self.train = gr.Button("Train on these rows", size="lg", visible=False)
                self.typed = gr.Textbox(visible="hidden")
            with gr.Column(scale=3, min_width=320):
                self.rows = panel(html().made_rows([], 0), elem_id="made-rows")

    def connect(self, page: Any) -> None:
        taken = {self.upload, self.files, self.problem}
        self.upload.upload(self._take, [self.upload, self.files], taken, **QUIETLY)
        self.job.connect(page, [self.files, self.teacher, self.about], self._make, self.rows, self.train)

    def list_documents(self) -> Any:
        return gr.update(choices=self.workspace.documents())

    def _take(self, uploads: list[str], chosen: list[str]) -> Update:
        problems = ""
        for path in map(Path, uploads):
            try:
                if data_suffix(path.name) not in DOCUMENTS:
                    raise InputError(path.name, "is no document.", f"These can be read: {', '.join(DOCUMENTS)}.")
                chosen = list(dict.fromkeys([*chosen, self.workspace.add_upload(path)]))
            except (InputError, OSError) as error:
                problems += error_html(error)
            path.unlink(missing_ok=True)
        return {self.upload: None, self.problem: problems, self.files: self.list_documents() | {"value": chosen}}

    def _make(self, progress: Progress, names: list[str] | None, teacher: str | None, about: str | None) -> str:
        self.made, files = "", [self.workspace.file(name, "Documents") for name in names or [""]]
        if not (teacher := (teacher or "").strip()):
            raise InputError("Model that writes", "is empty.", "Choose one.")
        require_confined(load_recipe({"teacher": teacher}), self.workspace)
        (folder := self.workspace.root / UPLOADS).mkdir(exist_ok=True)
        candidates = (folder / f"{name}.jsonl" for name in numbered(f"{files[0].name.partition('.')[0]}-questions"))
        out = next(path for path in candidates if not path.exists())
        models.release_memory()
        arguments = {"documents": list(map(str, files)), "teacher": teacher, "about": (about or "").strip() or None}
        report = call_apart("synthesize", progress, **arguments, out=str(out))
        self.made = self.workspace.name_of(out)
        return str(html().synthesized(report, self.made))

    def edited(self, typed: str) -> str:
        """The file to train on. `typed` has the texts of each row that was changed, or `None` if it was left out."""
        changes = {int(number): texts for number, texts in json.loads(typed or "{}").items()}
        if not changes:
            return self.made
        kept = []
        for number, row in enumerate(map(json.loads, (self.workspace.root / self.made).read_bytes().splitlines())):
            if (texts := changes.get(number, [])) is not None and all(map(str.strip, texts)):
                for turn, text in zip(row["messages"], texts, strict=False):
                    turn["content"] = text.strip()
                kept.append(json_text(row))
        return self.workspace.add_lines(f"{Path(self.made).stem}-edited.jsonl", kept)

    def _made(self) -> Update:
        lines = (self.workspace.root / self.made).read_bytes().splitlines() if Path(self.made).is_file() else []
        rows = list(map(json.loads, islice(lines, ROWS_SHOWN)))
        return {self.rows: html().made_rows(rows, len(lines)), self.train: gr.update(visible=bool(rows))}
