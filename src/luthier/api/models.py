"""The verbs that take a trained model: to score it, to ask it, or to export it."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from luthier.api.common import (
    PathLike,
    libraries,
    progress_of,
    require_model,
    responder_for,
    target_for,
    target_recipe,
    with_drawn_problems,
)
from luthier.data.passages import find_documents, read_passages
from luthier.data.rows import Tally
from luthier.data.writers import WRITERS
from luthier.errors import InputError, explaining_os_errors, require, require_at_least
from luthier.recipe import keys
from luthier.recipe.loading import Overrides, load_recipe
from luthier.recipe.schema import Export
from luthier.runs import notebook
from luthier.runs.run import Listener, is_run
from luthier.tasks import task_named

if TYPE_CHECKING:
    from luthier.generation.predicting import LoadedModel

MOST_QUESTIONS = 20


def _pattern(extract: str | None) -> re.Pattern[str] | None:
    try:
        return re.compile(extract) if extract else None
    except re.error as error:
        raise InputError(f"--extract {extract}", f"is not a regular expression ({error}).", "Try '#### (.+)'") from None


@explaining_os_errors()
def evaluate(
    target: PathLike,
    data: Any = None,
    *,
    generate: bool = False,
    extract: str | None = None,
    save: PathLike | None = None,
    max_new_tokens: int | None = None,
    base: bool = True,
    metric: str | None = None,
    reward: str | Sequence[str] | None = None,
    tool: str | Sequence[str] | None = None,
    environment: str | None = None,
    max_turns: int | None = None,
    task: str | None = None,
    fail_under: float | None = None,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score a run, checkpoint, adapter, model or GGUF file, as `luthier eval --json` prints it.

    With `fail_under`, `passed` says whether the score on unseen rows is at least that, and the model is not broken.
    """
    if fail_under is not None and not (isinstance(fail_under, int | float) and math.isfinite(fail_under)):
        raise InputError("--fail-under", f"should be a number, but is {fail_under!r:.40}.", "Write 85% as 0.85.")
    require_at_least(1, max_new_tokens=1 if max_new_tokens is None else max_new_tokens)
    is_gguf = Path(target).suffix.lower() == ".gguf" and Path(target).is_file()
    recipe = target_recipe(Path(target).absolute().parent if is_gguf else target, data, set, options)
    settings = recipe.data.replace(task=task_named(task).kind) if task else recipe.data
    if environment and not settings.sources and not is_run(Path(target)):
        settings = with_drawn_problems(settings)
    episodes = {"tool": tool, "environment": environment, "max_turns": max_turns}
    pattern, scoring = _pattern(extract), load_recipe(None, {"metric": metric, "reward": reward, **episodes})
    if is_gguf and (reward or scoring.episodes.are_on):
        raise InputError(
            "--reward" if reward else "--tool", "does not work on a GGUF file.", "Score the run that it was made from."
        )
    if save is not None and (Path(save).exists() or not Path(save).parent.is_dir()):
        raise InputError(f"--save {save}", "exists already, or its folder does not.", "Name a new file.")
    with libraries():
        from luthier.evaluation.evaluating import EvalOptions, evaluate_gguf, evaluate_target

        wanted = EvalOptions(
            generate=bool(generate or pattern or save or max_new_tokens),
            max_new_tokens=max_new_tokens,
            extract=pattern,
            save=Path(save) if save else None,
            metric=scoring.eval.metric,
            rewards=scoring.rewards.use,
            episodes=scoring.episodes,
            with_base=base,
            fail_under=fail_under,
        )
        if is_gguf:
            return notebook.ShownEvaluation(evaluate_gguf(Path(target), settings, wanted, progress_of(on_event)))
        return notebook.ShownEvaluation(evaluate_target(target_for(recipe), settings, wanted, progress_of(on_event)))


@explaining_os_errors()
def compare(
    *runs: PathLike | Sequence[PathLike],
    data: Any = None,
    metric: str | None = None,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score runs on the same rows, say whether they differ, and list the settings that do."""
    targets = [run for each in runs for run in ([each] if isinstance(each, str | os.PathLike) else each)]
    if len(targets) < 2:
        raise InputError(cause="There is nothing to compare.", fix="Name at least two runs.")
    recipes = [target_recipe(target, data, set, options) for target in targets]
    metric = load_recipe(None, {"metric": metric}).eval.metric
    with libraries():
        from luthier.evaluation.comparing import compare_targets

        opening = [partial(target_for, each) for each in recipes]
        return notebook.ShownComparison(compare_targets(opening, recipes[0].data, metric, progress_of(on_event)))


@explaining_os_errors()
def generate(
    model: PathLike,
    prompts: Any,
    out: PathLike,
    *,
    batch_size: int = 16,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    seed: int = 0,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write a model's answers to `out` as training data. Called again, it goes on where it stopped."""
    require_at_least(1, batch_size=batch_size, max_new_tokens=max_new_tokens)
    require_at_least(0, seed=seed)
    require_at_least(0.0, temperature=temperature)
    recipe = target_recipe(model, prompts, set, options)
    if Path(out).suffix != ".jsonl" or Path(out).is_dir():
        raise InputError(f"--out {out}", "should be a file whose name ends in .jsonl.")
    with libraries():
        from luthier.generation.jobs import Sampling
        from luthier.generation.synthesis import write_answers

        responder, sampling = responder_for(recipe, constrain=False), Sampling(max_new_tokens, temperature, seed=seed)
        return dict(write_answers(responder, recipe.data, Path(out), sampling, batch_size, progress_of(on_event)))


def _require_own_file(out: Path) -> None:
    if out.suffix.lower() != ".jsonl" or out.is_dir():
        raise InputError(f"--out {out}", "should be a file whose name ends in .jsonl.")
    if out.exists():
        with out.open("rb") as file:
            if b'"origin": "model-written"' not in file.readline(100_000):
                raise InputError(f"--out {out}", "exists already, and is never overwritten.", "Pick a new name.")


@explaining_os_errors()
def synthesize(
    documents: PathLike | Sequence[PathLike],
    teacher: PathLike,
    out: PathLike,
    *,
    questions: int = 3,
    about: str | None = None,
    limit: int | None = None,
    precision: str | None = None,
    set: Overrides = (),
    on_event: Listener | None = None,
) -> dict[str, Any]:
    """Write questions and answers about documents to `out`, ready for `train`. Called again, it goes on."""
    require_at_least(1, questions=questions, limit=1 if limit is None else limit)
    if questions > MOST_QUESTIONS:
        raise InputError(f"--questions {questions}", f"is over the limit of {MOST_QUESTIONS} for a passage.")
    recipe = load_recipe(None, {"teacher": os.fspath(teacher), "precision": precision}, set)
    assert recipe.teacher is not None
    usable = {"teacher": {"name", "revision", "quantization", "trust_remote_code"}, "data": {"encoding"}}
    usable["sampling"] = {"max_new_tokens"}
    usable["runtime"] = {"device", "precision", "fast_path"}
    if recipe.model_dump(exclude_unset=True) != recipe.model_dump(exclude_unset=True, include=usable):
        names = ", ".join(f"{section}.{key}" for section, keys in usable.items() for key in sorted(keys))
        raise InputError("--set", f"synthesize takes only {names}.", "Leave the others out.")
    if not recipe.teacher.is_remote:
        require_model(recipe.teacher.name, "--teacher")
    _require_own_file(path := Path(out).expanduser())
    names_given = [os.fspath(x) for x in ([documents] if isinstance(documents, str | os.PathLike) else documents)]
    tally, progress = Tally(), progress_of(on_event)
    passages = read_passages(find_documents(names_given, tally), recipe.data.encoding, tally, progress)
    if not passages:
        raise InputError(", ".join(names_given), " ".join(["there is no passage to ask about.", *tally.messages()]))
    if limit and limit < len(passages):
        tally.warn(f"--limit takes the first {limit:,} of {len(passages):,} passages.")
    with libraries():
        from luthier.generation import synthesis
        from luthier.generation.completer import CachedTeacher

        most_tokens = recipe.sampling.max_new_tokens if recipe.sampling.model_fields_set else None
        teacher_model = CachedTeacher(recipe.teacher, recipe.runtime)
        if target := teacher_model.completer.target:
            target.require_language_model("write questions")
        wanted = synthesis.SynthesisOptions(questions, about, most_tokens)
        return dict(synthesis.synthesize(passages[:limit], teacher_model, wanted, path, tally, progress))


@explaining_os_errors()
def predict(
    target: PathLike,
    data: Any,
    out: PathLike | None = None,
    *,
    max_new_tokens: int = 512,
    constrain: bool = True,
    probabilities: bool = False,
    least_sure_first: bool = False,
    set: Overrides = (),
    on_event: Listener | None = None,
    **options: Any,
) -> Any:
    """Write every row to `out` with its prediction, confidence and problem. A second call goes on after a stop.

    With `probabilities`, each label or tag gets a column too. `least_sure_first` sorts the rows by confidence.
    Without `out`, `data` is a pandas DataFrame, and a new one is returned.
    """
    require_at_least(1, max_new_tokens=max_new_tokens)
    if out is None:
        if not hasattr(data, "itertuples"):
            raise InputError("out", "is missing.", "Name a file to write, or give a pandas DataFrame to get one back.")
        model = load(target, constrain=constrain, set=set, **options)
        frame = model.predict_frame(data, max_new_tokens=max_new_tokens, probabilities=probabilities)
        return frame.sort_values("confidence", kind="stable") if least_sure_first else frame
    recipe, path = target_recipe(target, data, set, options), Path(out).expanduser()
    if not recipe.data.sources:
        raise InputError(cause="There is no data to answer.", fix="Name a file.", key="data.sources")
    if path.suffix.lower() not in WRITERS:
        raise InputError(f"--out {path}", "has no suffix that can be written.", f"Use one of: {', '.join(WRITERS)}.")
    if os.path.lexists(path):
        raise InputError(f"--out {path}", "exists already, and is never overwritten.", "Pick a new name.")
    if path.suffix.lower() == ".xlsx":
        require("openpyxl", "Writing .xlsx", "xlsx")
    with libraries():
        from luthier.generation.predicting import Asking, predict_file

        responder = responder_for(recipe, constrain=constrain)
        asking = Asking(max_new_tokens, probabilities, least_sure_first)
        return dict(predict_file(responder, recipe.data, path, asking, progress_of(on_event)))


@explaining_os_errors()
def load(target: PathLike, *, constrain: bool = True, set: Overrides = (), **options: Any) -> "LoadedModel":
    """Load a run, checkpoint, adapter or model once, for many calls of `predict(rows)` and `chat(messages)`."""
    recipe = target_recipe(target, None, set, options)
    with libraries():
        from luthier.generation.predicting import LoadedModel

        return LoadedModel(responder_for(recipe, constrain=constrain), recipe.data)


@explaining_os_errors()
def chat(
    target: PathLike,
    message: str | Sequence[Mapping[str, Any]],
    *,
    image: Any = None,
    tool: str | Sequence[str] | None = None,
    system: str | None = None,
    max_new_tokens: int = 512,
    temperature: float = 0.0,
    set: Overrides = (),
) -> str:
    """One reply, prompted and stopped as in training. `message` is a text, or a conversation's turns so far.

    `image` opens the last message. It is a path or an image of Pillow's, or a list of those.
    With a `tool`, the model's calls are run, and the reply is its last.
    """
    require_at_least(1, max_new_tokens=max_new_tokens)
    require_at_least(0.0, temperature=temperature)
    recipe = target_recipe(target, None, set, {})
    with libraries():
        from luthier.generation.target import ChatSettings, ShownPictures, episode_of, reply, turns_of

        opened = target_for(recipe)
        shown = ShownPictures(opened, Path())
        turns, images = turns_of(message, pictures=shown), image if isinstance(image, list | tuple) else [image]
        turns[-1].content = "".join(shown(each) for each in images if each is not None) + turns[-1].content
        settings = ChatSettings(system, max_new_tokens, temperature)
        if toolbox := opened.toolbox(load_recipe(None, {"tool": tool}).episodes):
            return episode_of(opened, turns, settings, toolbox).answer
        return reply(opened, turns, settings).text


@explaining_os_errors()
def export(run: PathLike, to: str, out: PathLike, *, set: Overrides = (), **options: Any) -> dict[str, Any]:
    """Write or upload a model in another form. `options` are dtype, quant, merge and public."""
    given = {"to": to, "out": os.fspath(out)} | {name: value for name, value in options.items() if value is not None}
    try:
        settings = Export.model_validate(given)
    except ValidationError as error:
        raise keys.explain(error, {name: f"--{name}" for name in given}, "export") from None
    recipe = target_recipe(run, None, set, {})
    with libraries():
        from luthier.exports.exporting import export_target
        from luthier.generation.target import Target

        return dict(export_target(Target(recipe.model), settings))
