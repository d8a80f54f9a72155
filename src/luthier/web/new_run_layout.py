"""The controls of the New run tab."""

import json
from collections.abc import Iterable
from typing import Any

import gradio as gr

from luthier.recipe.schema import DEFAULT_MODEL
from luthier.web import form
from luthier.web.markup import html, panel, upload_box
from luthier.web.problems import RECIPE, START
from luthier.web.workspace import Workspace

MODELS = [DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-1.7B", "Qwen/Qwen3-8B"]


def objective_choices(names: Iterable[str]) -> list[tuple[str, str]]:
    return [(label, name) for name, label in form.OBJECTIVES.items() if name in names]


class NewRunLayout:
    def __init__(self, workspace: Workspace) -> None:
        self.controls: dict[str, Any] = {}
        self.problems: dict[str, Any] = {}
        self.folds: dict[str, list[Any]] = {}
        """What has to be open for a section to be seen."""
        with gr.Row(elem_id="new-run"):
            with gr.Column(scale=2, min_width=320, elem_id="form"):
                self._data(workspace)
                self._dropdown(form.MODEL, MODELS, info="A name on the Hub, or a folder in the workspace")
                self._problem("model")
                with gr.Row():
                    self._dropdown(form.OBJECTIVE, objective_choices(["sft"]), typed=False, scale=2, min_width=240)
                    self._control(form.MINUTES, min_width=130)
                self._problem("goal")
                self.start = gr.Button("Start", variant="primary", size="lg", elem_id="start")
                self._problem(START)
                self._folded()
            with gr.Column(scale=3, min_width=320):
                with gr.Row(elem_id="columns"):
                    for field in form.SECTIONS["columns"]:
                        self._dropdown(field, [("Automatic", "")], typed=False, min_width=200)
                self._problem("columns")
                self.estimate = panel(elem_id="estimate")
                self.preview = panel(html().welcome(), elem_id="preview")
                self.measure = gr.Button("Measure time and memory on a few real steps", size="md", visible=False)
                self.measured = panel()
        # Kept in the browser, so that each request is complete in itself, whatever came before it.
        self.settled = gr.Textbox(json.dumps(form.EMPTY), visible="hidden")
        self.previewed = gr.Textbox(visible="hidden")

    def _problem(self, section: str, *folds: Any) -> None:
        self.problems[section] = panel(elem_id=f"problem-{section.split()[0].lower()}")
        self.folds[section] = list(folds)

    def _dropdown(self, field: form.Field, choices: list[Any], *, typed: bool = True, **options: Any) -> None:
        self.controls[field.path] = gr.Dropdown(
            choices,
            value=field.empty,
            label=field.label,
            allow_custom_value=typed,
            filterable=typed,
            interactive=True,
            **{"min_width": 170} | options,
        )

    def _control(self, field: form.Field, min_width: int = 170) -> None:
        if field.choices or field.path == "model.start_from":
            self._dropdown(field, list(field.choices), typed=not field.choices)
        elif field.is_switch:
            self.controls[field.path] = gr.Checkbox(field.empty, label=field.label, interactive=True, min_width=170)
        else:
            size = {"max_lines": 8 if field.path in ("data.system", form.REWARDS.path) else 1, "min_width": min_width}
            self.controls[field.path] = gr.Textbox(
                "", label=field.label, placeholder=field.hint, interactive=True, **size
            )

    def _data(self, workspace: Workspace) -> None:
        self.upload = upload_box("CSV, JSON, Excel, Parquet or text", workspace.upload_mb, "upload")
        self.upload_problem = panel(elem_id="problem-upload")
        self._dropdown(form.DATA, [], info="A file in the workspace, or a Hub data set as owner/name")
        self._problem("data")
        with gr.Accordion("Paste text instead", open=False) as self.paste_fold:
            example = "JSON, JSON Lines, or plain pairs:\n\nTranslate: cat\n/\nchat\n####\nTranslate: dog\n/\nchien"
            self.pasted = gr.Textbox(label="Rows", placeholder=example, lines=9, max_lines=14)
            with gr.Row():
                for field in form.SEPARATORS:
                    self._control(field)
            self.use_pasted = gr.Button("Use this text", size="md")
            self._problem("paste", self.paste_fold)

    def _folded(self) -> None:
        with gr.Accordion("More settings", open=False) as more:
            for title, fields in form.FOLDED.items():
                with gr.Accordion(title, open=False) as fold:
                    with gr.Row():
                        for field in fields:
                            self._control(field)
                    self._problem(title, more, fold)
            with gr.Accordion(RECIPE, open=False) as fold:
                self.yaml = gr.Code(
                    form.FIRST_YAML, "yaml", label="Recipe", interactive=True, buttons=["copy"], elem_id="yaml"
                )
                self._problem(RECIPE, more, fold)
