"""The New run tab: its controls, and what they do."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr

import luthier
from luthier.display import short_path
from luthier.errors import InputError
from luthier.recipe.command import train_command
from luthier.recipe.loading import load_recipe
from luthier.recipe.schema import DEFAULT_MODEL, Recipe
from luthier.runs.checkpoints import list_checkpoints
from luthier.runs.plans import PlanSummary
from luthier.runs.run import require_unused
from luthier.tasks import task_types
from luthier.web import fields, form, models
from luthier.web.apart import call_apart
from luthier.web.form import Problem, locate
from luthier.web.markup import AS_TYPED, QUIETLY, Update, error_html, html, panel, upload_box
from luthier.web.workspace import Workspace, require_confined

MODELS = [
    *(fields.AUTOMATIC, DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"),
    *("Qwen/Qwen3-0.6B", "Qwen/Qwen3-1.7B", "Qwen/Qwen3-8B"),
]
MODEL_HINT = "A name on the Hub, or a folder in the workspace"
# The page reloads itself when the server comes back, which must not empty the form.
KEEP_DRAFT = "(text) => { sessionStorage.setItem('luthier-recipe', text); }"
KEEP_PASTED = """(text) => {
  try { sessionStorage.setItem('luthier-pasted', text); } catch { sessionStorage.removeItem('luthier-pasted'); }
}"""
RECALL_DRAFT = """(text, pasted) => [
  sessionStorage.getItem('luthier-recipe') ?? text, sessionStorage.getItem('luthier-pasted') ?? pasted]"""
TAKE_REWRITTEN = """(reply, text, settled) => {
  const {basis, ...rewritten} = JSON.parse(reply);
  return (text ?? '') === basis ? [rewritten.text, rewritten.settled] : [text, settled];
}"""
"""If the YAML has been typed in since, the field's edit stays unsettled, and is merged in when that ends."""
SCROLL_TO_PROBLEM = """() => { setTimeout(() => {
  document.querySelector('#new-run [role=alert]')?.scrollIntoView({block: 'center', behavior: 'smooth'});
}, 300); }"""


def objective_choices(names: Iterable[str]) -> list[tuple[str, str]]:
    return [(label, name) for name, label in fields.OBJECTIVES.items() if name in names]


def _first_choices(field: fields.Field) -> list[tuple[str, str]]:
    return [("None" if field == fields.REJECTED else "Automatic", "")]


def _joined(prompts: Sequence[str], names: Sequence[str]) -> list[tuple[str, str]]:
    """The prompt's columns, if they are several, and they with each other column."""
    longer = [[*prompts, name] for name in names if name not in prompts and "," not in name]
    several = [each for each in (prompts, *longer) if len(each) > 1 and set(prompts) <= set(names)]
    return [(" + ".join(each), ",".join(each)) for each in several]


def _has_data(recipe: Recipe) -> bool:
    return bool(recipe.data.sources or recipe.stages or (recipe.teacher and recipe.teacher.unlabelled))


class NewRunTab:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.controls: dict[str, Any] = {}
        self.problems: dict[str, Any] = {}
        self.folds: dict[str, list[Any]] = {}
        """What has to be open for a section to be seen."""
        with gr.Row(elem_id="new-run"):
            with gr.Column(scale=2, min_width=320, elem_id="form"):
                self._data_controls()
                self._dropdown(fields.MODEL, MODELS, info=MODEL_HINT)
                self._problem("model")
                with gr.Row():
                    self._dropdown(fields.OBJECTIVE, objective_choices(["sft"]), typed=False, scale=2, min_width=240)
                    self._control(fields.MINUTES, min_width=130)
                self._problem("goal")
                self.start = gr.Button("Start", variant="primary", size="lg", elem_id="start")
                self._problem(form.START)
                self._folded()
            with gr.Column(scale=3, min_width=320):
                with gr.Row(elem_id="columns"):
                    for field in fields.SECTIONS["columns"]:
                        self._dropdown(field, _first_choices(field), typed=False, min_width=150)
                self._problem("columns")
                self.estimate = panel(elem_id="estimate")
                self.preview = panel(html().welcome(), elem_id="preview")
                self.measure = gr.Button("Measure time and memory on a few real steps", size="md", visible=False)
                self.measured = panel()
        # Kept in the browser, so that each request is complete in itself, whatever came before it.
        self.settled = gr.Textbox(json.dumps(fields.EMPTY), visible="hidden")
        self.previewed, self.rewritten = gr.Textbox(visible="hidden"), gr.Textbox(visible="hidden")
        self.typed_last = gr.Textbox("field", visible="hidden")
        self.data, self.model = self.controls[fields.DATA.path], self.controls[fields.MODEL.path]
        self.inputs = {self.yaml, self.settled, self.typed_last, self.pasted, *self.controls.values()}
        self.notices = {*self.problems.values(), *(fold for folds in self.folds.values() for fold in folds)}
        self.listings = {self.data, self.controls[fields.START_FROM.path]}
        self.pickers = {self.controls[field.path] for field in (*fields.SECTIONS["columns"], fields.OBJECTIVE)}
        """The lists whose choices depend on the data."""

    def _problem(self, section: str, *folds: Any) -> None:
        self.problems[section] = panel(elem_id=f"problem-{section.split()[0].lower()}")
        self.folds[section] = list(folds)

    def _dropdown(self, field: fields.Field, choices: list[Any], *, typed: bool = True, **options: Any) -> None:
        options = {"allow_custom_value": typed, "filterable": typed, "interactive": True, "min_width": 170} | options
        self.controls[field.path] = gr.Dropdown(choices, value=field.empty, label=field.label, **options)

    def _control(self, field: fields.Field, min_width: int = 170) -> None:
        if field.choices or field.path == "model.start_from":
            self._dropdown(field, list(field.choices), typed=not field.choices)
        elif field.is_switch:
            self.controls[field.path] = gr.Checkbox(field.empty, label=field.label, interactive=True, min_width=280)
        else:
            size = {"max_lines": 8 if field.path in ("data.system", fields.REWARDS.path) else 1, "min_width": min_width}
            self.controls[field.path] = gr.Textbox(
                "", label=field.label, placeholder=field.hint, interactive=True, **size
            )

    def _data_controls(self) -> None:
        self.upload = upload_box("A table, JSON, text or a zip of pictures", self.workspace.upload_mb, "upload")
        self.upload_problem = panel(elem_id="problem-upload")
        self._dropdown(fields.DATA, [], info="A file in the workspace, or a Hub data set as owner/name")
        self._problem("data")
        with gr.Accordion("Paste text instead", open=False) as self.paste_fold:
            example = "JSON, JSON Lines, or plain pairs:\n\nTranslate: cat\n/\nchat\n####\nTranslate: dog\n/\nchien"
            self.pasted = gr.Textbox(label="Rows", placeholder=example, lines=9, max_lines=14)
            with gr.Row():
                for field in fields.SEPARATORS:
                    self._control(field)
            self.use_pasted = gr.Button("Use this text", size="md")
            self._problem("paste", self.paste_fold)

    def _folded(self) -> None:
        with gr.Accordion("More settings", open=False) as more:
            for title, own in fields.FOLDED.items():
                with gr.Accordion(title, open=False) as fold:
                    with gr.Row():
                        for field in own:
                            self._control(field)
                    self._problem(title, more, fold)
            with gr.Accordion(form.RECIPE, open=False) as fold:
                self.yaml = gr.Code(
                    form.FIRST_YAML, "yaml", label="Recipe", interactive=True, buttons=["copy"], elem_id="yaml"
                )
                self._problem(form.RECIPE, more, fold)

    def connect(self, page: Any, show_run: Any) -> None:
        """Wire up the controls. `show_run` is a component that takes the name of a run that has been started."""
        # Only the user's own edits count. Gradio applies a reply control by control, and `change` would fire in
        # between, when those still to come look as if they had been edited.
        edits = [self.yaml.blur, self.pasted.blur, self.use_pasted.click]
        for control in self.controls.values():
            edits += [control.blur, control.submit] if isinstance(control, gr.Textbox) else [control.input]
        panels = {self.preview, self.estimate, self.measure, self.measured}
        latest = AS_TYPED | {"trigger_mode": "always_last"}
        gr.on(edits, *self._settling, **latest)
        entered = [each.input if isinstance(each, gr.Checkbox) else each.focus for each in self.controls.values()]
        gr.on(entered, None, None, self.typed_last, js="() => 'field'")
        self.yaml.focus(None, None, self.typed_last, js="() => 'yaml'")
        self.rewritten.change(
            None, [self.rewritten, self.yaml, self.settled], [self.yaml, self.settled], js=TAKE_REWRITTEN
        )
        kept = [self.yaml, self.pasted]
        recalled = page.load(self._recalled, kept, {*kept, self.settled, self.paste_fold}, js=RECALL_DRAFT, **AS_TYPED)
        self.settle_after(recalled)
        self.pasted.change(None, self.pasted, js=KEEP_PASTED)
        self.previewed.change(
            self._preview, self.previewed, self.notices | panels | self.pickers | {self.model}, **latest
        )
        self.previewed.change(None, self.previewed, js=KEEP_DRAFT)
        taken = {self.upload, self.upload_problem, self.data, self.controls[fields.TEMPLATE.path]}
        self.settle_after(self.upload.upload(self._take_upload, [self.upload, self.data], taken, **QUIETLY))
        self.measure.click(self._measure, self.inputs, {self.measure, self.measured}, **AS_TYPED)

        def start(typed: Update) -> Iterator[Update]:
            yield {self.start: gr.update(value="Starting…", interactive=False)}
            ready = {self.start: gr.update(value="Start", interactive=True)}
            try:
                yield ready | {show_run: self._start(typed)} | self._show(None)
            except Exception as error:
                yield ready | self._show(locate(error))

        started = self.start.click(start, self.inputs, self.notices | {self.start, show_run}, **AS_TYPED)
        started.then(None, js=SCROLL_TO_PROBLEM)

    @property
    def _settling(self) -> tuple[Any, set[Any], set[Any]]:
        shown = self.pasted, self.rewritten, self.previewed, self.problems["paste"], self.upload_problem
        return self._settle, self.inputs, {*self.controls.values(), *shown}

    def settle_after(self, event: Any) -> None:
        """For an event that sets a field on the user's behalf."""
        event.then(*self._settling, **AS_TYPED)

    def _recalled(self, text: str, pasted: str) -> Update:
        """The draft from before a reload. Every filled-in field counts as edited, so that it wins over that."""
        shown = {self.yaml: text, self.settled: json.dumps(fields.EMPTY)}
        return shown | ({self.pasted: pasted, self.paste_fold: gr.update(open=True)} if pasted else {})

    def list_choices(self) -> Update:
        starts: list[str] = []
        for name, run in self.workspace.runs().items():
            if run.output.is_dir():
                starts.append(name)
            starts += [self.workspace.name_of(checkpoint.path) for checkpoint in list_checkpoints(run.path)]
        data = gr.update(choices=self.workspace.files()[0])
        return {self.data: data, self.controls[fields.START_FROM.path]: gr.update(choices=[("None", ""), *starts])}

    def _values(self, typed: Update) -> fields.Values:
        return {path: typed[control] or fields.EMPTY[path] for path, control in self.controls.items()}

    def _columns_of(self, name: str) -> list[str]:
        with suppress(InputError):
            return models.column_names(self._allowed_recipe({"data": name}).data)
        return []

    def _pasted_is_data(self, typed: Update) -> bool:
        """It is for as long as the box holds text, unless other data has just been chosen."""
        before = json.loads(typed[self.settled])[fields.DATA.path]
        is_replaced = self._values(typed)[fields.DATA.path] != before or (
            before and form.data_in(typed[self.yaml] or "") != before
        )
        return bool((typed[self.pasted] or "").strip()) and not is_replaced

    def _draft(self, typed: Update) -> form.Draft:
        values, settled = self._values(typed), json.loads(typed[self.settled])
        if self._pasted_is_data(typed):
            values[fields.DATA.path] = self.workspace.add_pasted(typed[self.pasted])
        lookups = form.Lookups(self._columns_of, self.workspace.model_of)
        return form.reconcile(
            typed[self.yaml] or "", values, settled, lookups, yaml_is_newer=typed[self.typed_last] == "yaml"
        )

    def _allowed_recipe(self, settings: dict[str, Any]) -> Recipe:
        recipe = load_recipe(settings)
        require_confined(recipe, self.workspace)
        return recipe

    def _show(self, problem: Problem | None) -> Update:
        shown: Update = dict.fromkeys(self.problems.values(), "")
        if problem:
            shown[self.problems[problem.section]] = html().problem(problem.text)
            shown |= {fold: gr.update(open=True) for fold in self.folds[problem.section]}
        return shown

    def _settle(self, typed: Update) -> Update:
        try:
            draft, values = self._draft(typed), self._values(typed)
        except InputError as error:
            if (problem := locate(error)).section == "paste":
                return {self.problems["paste"]: html().problem(problem.text)}
            return {self.previewed: typed[self.yaml]}  # The preview says what is wrong with it.
        changed = {self.controls[path]: value for path, value in draft.values.items() if value != values[path]}
        for picker in self.pickers & changed.keys():  # The preview then offers the other choices.
            value, field = (
                changed[picker],
                next(fields.FIELDS[path] for path, x in self.controls.items() if x is picker),
            )
            is_objective = field == fields.OBJECTIVE
            choices = (
                objective_choices(["sft", value]) if is_objective else [*_first_choices(field), *filter(None, [value])]
            )
            changed[picker] = gr.update(value=value, choices=choices)
        if typed[self.pasted] and not self._pasted_is_data(typed) and typed[self.pasted].strip():
            self.workspace.add_pasted(typed[self.pasted])  # It stays among the uploads.
            changed[self.pasted] = ""
        if draft.reset:
            changed[self.upload_problem] = html().note(f"Reset for the new data: {', '.join(draft.reset)}.")
        rewritten = {"basis": typed[self.yaml] or "", "text": draft.text, "settled": json.dumps(draft.values)}
        return changed | {self.rewritten: json.dumps(rewritten | {"at": time.time()}), self.previewed: draft.text}

    def _take_upload(self, uploaded: str, chosen: str | None = None) -> Update:
        """It speaks only of the upload. Other problems hold until the preview finds them mended."""
        emptied = {self.upload: None, self.upload_problem: ""}
        try:
            name = self.workspace.add_upload(Path(uploaded))
        except (InputError, OSError) as error:
            return emptied | {self.upload_problem: error_html(error)}
        finally:
            Path(uploaded).unlink()
        data, templates = self.workspace.files()
        if name in templates:
            note = f"{name} is a prompt template. Choose your data, then pick it under Template."
            return emptied | self._offer_templates(templates) | {self.upload_problem: html().note(note)}
        if chosen and (problem := models.first_problem(self._allowed_recipe({"data": name}).data)):
            kept = f"{problem}\nThe form is as it was. To use the file all the same, choose it under Data."
            return emptied | {self.upload_problem: error_html(InputError(kept)), self.data: gr.update(choices=data)}
        return emptied | {self.data: gr.update(value=name, choices=data)}

    def _offer_columns(self, recipe: Recipe, plan: PlanSummary | None) -> Update:
        """The pickers' choices, with what was detected where nothing is picked."""
        data, names = recipe.data, models.column_names(recipe.data)
        answer, rejected = form.answer_and_rejected(data.answer or "", recipe.objective)
        prompts = data.prompt.split(",") if data.prompt else plan["prompt_columns"] if plan else []
        joined = _joined(prompts, [each for each in names if each != (answer or (plan and plan["answer_column"]))])
        tasks = [(each.title, kind) for kind, each in task_types().items() if each.form == "answers"]
        pickers: dict[fields.Field, tuple[Any, Any, list[Any]]] = {
            fields.PROMPT: (data.prompt, plan and " + ".join(prompts), [*names, *joined]),
            fields.ANSWER: (answer, plan and plan["answer_column"], names),
            fields.REJECTED: (rejected, None, names if len(names) > 2 and (answer or not plan) else []),
            fields.TASK: (
                data.task,
                plan and task_types()[plan["task"]["kind"]].title,
                tasks * (recipe.objective == "sft"),
            ),
        }
        fitting = objective_choices([*models.objectives_for(recipe), recipe.objective])
        offers: Update = {self.controls[fields.OBJECTIVE.path]: gr.update(choices=fitting)}
        for field, (chosen, detected, choices) in pickers.items():
            found = None if chosen else detected
            others = [each for each in choices if found != (each if isinstance(each, str) else each[0])]
            others += [chosen] if chosen and chosen not in (x if isinstance(x, str) else x[1] for x in others) else []
            offers[self.controls[field.path]] = gr.update(
                choices=[*([(found, "")] if found else _first_choices(field)), *others],
                label=f"{field.label.removesuffix(' column')} (detected)" if found else field.label,
                visible=True if found or others else "hidden",
            )
        is_chosen = plan and "name" not in recipe.model.model_fields_set and not recipe.model.start_from
        info = f"Chosen for this data: {plan['model']}" if plan and is_chosen else MODEL_HINT
        if recipe.model.start_from:
            info = f"Goes on from {short_path(recipe.model.start_from)}, as set under More settings"
        offers[self.model] = gr.update(info=info)
        return offers | self._offer_templates([*self.workspace.files()[1], data.template and short_path(data.template)])

    def _offer_templates(self, templates: Sequence[str | None]) -> Update:
        names = dict.fromkeys(filter(None, ["alpaca", *templates]))
        return {self.controls[fields.TEMPLATE.path]: gr.update(choices=[("Model's own", ""), *names])}

    def _require_ready(self, recipe: Recipe) -> None:
        if not _has_data(recipe):
            raise InputError("No data yet.", fix="Drop a file, choose one, or paste some text.", key="data.sources")
        require_unused(recipe.out)

    def _obstacle(self, recipe: Recipe) -> Update:
        """What Start would say. The preview of an edit can arrive after Start's answer, and must not wipe it."""
        try:
            self._require_ready(recipe)
        except InputError as error:
            return self._show(locate(error))
        return self._show(None)

    def _preview(self, text: str) -> Iterator[Update]:
        cleared = {self.estimate: "", self.measured: "", self.measure: gr.update(visible=False)}
        recipe = None
        try:
            recipe = self._allowed_recipe(form.settings_in(text))
            if not _has_data(recipe):
                yield cleared | self._show(None) | {self.preview: html().welcome()}
                return
            yield self._obstacle(recipe) | {self.estimate: html().busy("Reading the data…")}
            plans, seconds = models.describe_plans(recipe)
        except Exception as error:
            offers = self._offer_columns(recipe, None) if recipe else {}
            yield cleared | offers | self._show(locate(error)) | {self.preview: html().no_preview()}
            return
        yield self._offer_columns(recipe, plans[0]) | {
            self.estimate: html().estimate(plans, seconds),
            self.preview: html().preview(plans, train_command(recipe)),
            self.measure: gr.update(visible=True),
            self.measured: "",
        }

    def _measure(self, typed: Update) -> Iterator[Update]:
        yield {self.measure: gr.update(interactive=False), self.measured: html().busy("Timing a few steps…")}
        try:
            if any(run.status == "running" for run in self.workspace.runs().values()):
                cause = "A run is training, and measuring would take memory from it."
                raise InputError(cause=cause, fix="Try when it has ended.")
            models.release_memory()
            self._allowed_recipe(settings := self._draft(typed).settings)
            shown = html().measured(call_apart("dry_run", config=settings))
        except Exception as error:
            shown = error_html(error)
        yield {self.measure: gr.update(interactive=True), self.measured: shown}

    def _start(self, typed: Update) -> str:
        settings = self._draft(typed).settings
        self._require_ready(self._allowed_recipe(settings))
        models.release_memory()
        with models.using_libraries():
            return self.workspace.name_of(luthier.train(config=settings, detach=True, queue=True))
