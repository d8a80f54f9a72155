"""The run that `--start-from` names, and what an update takes over from it."""

from pathlib import Path
from typing import NamedTuple

from luthier import migrations
from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.split import Split
from luthier.data.corpus.store import for_source, with_sources
from luthier.data.rows import Tally
from luthier.data.shapes.advice import flags
from luthier.data.shapes.names import named_columns, plain_name
from luthier.data.sources.files import find_files
from luthier.display import Progress
from luthier.errors import InputError
from luthier.evaluation.eval_set import Decoder
from luthier.evaluation.records import inherited_split
from luthier.generation.prompting import Prompting
from luthier.objectives.base.objective import data_of
from luthier.recipe.schema import Recipe
from luthier.runs.moves import run_holding
from luthier.runs.run import Run
from luthier.tasks.task import Task, reading_hints
from luthier.weights.model_spec import ModelSpec

COLUMN_KEYS = ("prompt", "answer", "format")


class Parent(NamedTuple):
    """The run whose model this one starts from."""

    run: Run
    decoder: Decoder
    split: Split

    def had(self, task: Task) -> bool:
        return task.goes_on_with(self.decoder.prompting.task)


def parent_of(model_spec: ModelSpec, progress: Progress, notices: list[str]) -> Parent | None:
    folder = Path(model_spec.source.start_from or model_spec.source.name)
    if (run := run_holding(folder) if folder.is_dir() else None) is None:
        return None
    decoder = Decoder(Prompting.load(folder, model_spec.vocabulary), model_spec.vocabulary)
    return Parent(run, decoder, inherited_split(run, decoder, model_spec, progress, notices))


def with_parent_s_columns(recipe: Recipe, parent: Parent, notices: list[str]) -> Recipe:
    """Those that were named for the parent, if none are named now and the data has them.

    Other columns would give other prompts, among which the rows that the parent was trained on are not recognised.
    """
    stage, own, prompting = parent.run.last_stage, recipe.data, parent.decoder.prompting
    is_open = own.sources and own.format == "auto" and not (named_columns(own) or recipe.stages)
    if not (is_open and named_columns(stage.data) and migrations.inherits_columns(recipe.defaults)):
        return recipe
    tried = recipe.replace(data=own.replace(**{key: getattr(stage.data, key) for key in COLUMN_KEYS}))
    data = data_of(tried, None).replace(**reading_hints(prompting.task))
    if data.is_feedback != data_of(stage, None).is_feedback:  # The answer's columns mean something else there.
        return recipe
    data, tally = with_sources(data, data.sources, data.split), Tally()
    try:
        for source in data.sources:
            reading = Reading.to_train(for_source(data, source, None), parent.decoder.vocabulary)
            next(parse(find_files(source, tally, stream=data.stream), reading, tally), None)
    except InputError:
        return recipe
    then, now = ([*each.prompts, each.answer] for each in (prompting.columns, tally.columns))
    if then != now and any(map(str.isdecimal, named_columns(data))):  # Any table has a first and a second column.
        return recipe
    notices.append(f"The columns are those of {parent.run.path.name}. To choose others: --prompt and --answer")
    return tried


def notices_on_prompting(parent: Parent, prompting: Prompting) -> list[str]:
    """Where the model is asked otherwise than it has learnt."""
    earlier, notices = parent.decoder.prompting, list[str]()
    if earlier.style == "encoder" and earlier.task and prompting.task and earlier.task.kind != prompting.task.kind:
        tasks = f"The starting model's task is {earlier.task.title}, and this one is {prompting.task.title}"
        return [f"{tasks}, so it will no longer give its earlier answers. To begin anew, leave out --start-from."]
    if not (prompting.task and parent.had(prompting.task)):
        return notices
    then, now = (list(map(plain_name, each.columns.prompts)) for each in (earlier, prompting))
    if then != now and set(then) & set(now):
        notices.append(
            f"The starting model read {' + '.join(earlier.columns.prompts)}, and this run reads "
            f"{' + '.join(prompting.columns.prompts)}. Rows that it was trained on may therefore be among the scored "
            f"ones. To read them as it did: {flags(list(earlier.columns.prompts), None)}"
        )
    if parent.run.last_stage.data.system and prompting.system is None:
        notices.append("The starting model was trained with --system, and this run has none. Repeat it to keep it.")
    return notices
