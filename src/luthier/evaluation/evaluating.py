"""`luthier eval`."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from transformers import AutoTokenizer

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.feeds import Selection
from luthier.data.corpus.preparing import answers_in, read_eval_rows
from luthier.data.corpus.split import keys_of
from luthier.data.corpus.store import Stores, with_sources
from luthier.data.pictures import with_names
from luthier.data.shapes.shape import UnknownColumns
from luthier.display import Progress, counted, counting, short_path
from luthier.errors import InputError, explain_os_error, first_line, require
from luthier.evaluation import llama_cpp, records
from luthier.evaluation.answering import Answerer, AnyAnswerer, EncoderAnswerer
from luthier.evaluation.embeddings import with_embeddings_baseline, with_tower_baseline
from luthier.evaluation.eval_set import AnswerBudget, Decoder, build_eval_set, split_at_answer, task_of, worst_examples
from luthier.evaluation.metrics import metric_named, require_something_to_score
from luthier.evaluation.verdict import NOTHING_TO_COMPARE, BeforeAndAfter, assess, damage, is_far_behind, unknown_labels
from luthier.generation.episodes import Toolbox, tool_settings
from luthier.generation.prompting import Prompting
from luthier.generation.target import Target
from luthier.generation.user_code import named_in
from luthier.hardware.devices import find_device
from luthier.model.encoder import HeadScores
from luthier.model.planning import with_lengths
from luthier.model.root import Model
from luthier.model.scoring import Scores
from luthier.objectives.base.objective import objective_of
from luthier.objectives.base.rewards import RewardFunction, with_fitting_reward
from luthier.recipe.options import FLAGS
from luthier.recipe.resolved import RowType, resolve_data
from luthier.recipe.schema import BaseModelSpec, Data, Episodes, Recipe, Rewards, Source, reaches_out
from luthier.runs.checkpoints import list_checkpoints
from luthier.runs.events import finite
from luthier.runs.report import write_report
from luthier.runs.results import Acceptable, EvaluationReport, ScoreSummary
from luthier.sequences.rows import Group, examples_of, prompts_in
from luthier.storage import cache_folder, digest, write_atomically, write_json
from luthier.tasks import built_in_metrics, choose_task
from luthier.tasks.confidence import at_thresholds
from luthier.tasks.scores import Metric, wilson_interval
from luthier.tasks.task import EvalSet, Outputs, Reason, Task, reading_hints
from luthier.tasks.tokens import Tokens

FROM_THE_RUN = ("system", "max_length", "text_length", "separators", "detection")
COLUMNS = ("prompt", "answer", "format", "task")
START_SAMPLE = 200


class EvalOptions(NamedTuple):
    generate: bool = False
    max_new_tokens: int | None = None
    extract: re.Pattern[str] | None = None
    save: Path | None = None
    metric: str | None = None
    rewards: Sequence[str] = ()
    episodes: Episodes = Episodes()
    with_base: bool = True
    fail_under: float | None = None

    @property
    def budget(self) -> AnswerBudget:
        return AnswerBudget(math.inf, limit=self.max_new_tokens) if self.generate else AnswerBudget()


class Rows(NamedTuple):
    groups: Sequence[Group]
    task: Task
    warnings: list[str]


def last_stage(target: Target) -> Recipe:
    """For a model without its run, as much of that as the model itself stores."""
    if target.run:
        return target.run.last_stage
    columns, data = target.prompting.columns, Data(system=target.prompting.system)
    if columns.prompts and columns.answer and not target.prompting.template:
        data = data.replace(prompt=",".join(columns.prompts), answer=columns.answer)
    return Recipe(data=data)


def _as_in_training(target: Target, given: Data) -> list[Data]:
    """The settings to try: with the run's column names, then without. What the user gave wins."""
    trained, typed = last_stage(target).data, given.model_fields_set
    inherited = {key: getattr(trained, key) for key in FROM_THE_RUN if key not in typed}
    if "system" in inherited and target.prompting.system is not None:  # It may have come from the trained rows.
        inherited["system"] = target.prompting.system
    if "max_length" in typed:
        inherited.pop("text_length", None)
    if "task" in typed:
        inherited.pop("detection", None)
    if target.prompting.template and not given.template:
        content = target.prompting.template.as_json()
        inherited["template"] = str(cache_folder("templates") / f"{digest(content)}.json")
        write_json(Path(inherited["template"]), content)
    columns = {} if set(COLUMNS[:3]) & typed else {key: getattr(trained, key) for key in COLUMNS if key not in typed}
    return [given.replace(**inherited, **columns), given.replace(**inherited)]


def _read(
    target: Target, given: Data, row_type: RowType, progress: Progress, notices: list[str], tools: Mapping[str, Any]
) -> Stores:
    """A run that learnt from feedback is scored on feedback, if the data has any."""

    def read(settings: Data, row_type: RowType) -> Stores:
        resolved = with_sources(with_lengths(settings, target.model_spec, notices), settings.sources, settings.split)
        resolved = resolved.replace(row_type=row_type, **reading_hints(target.prompting.task), **tools)
        return read_eval_rows(resolved, target.model_spec.vocabulary, progress)

    with_columns, without = _as_in_training(target, given)
    if row_type in ("pairs", "thumbs"):
        for settings in (with_columns, without):
            with suppress(UnknownColumns):
                return read(settings, "thumbs")
        row_type = "demonstrations"
    try:
        return read(with_columns, row_type)
    except InputError as with_run_s_columns:
        if with_columns == without:
            raise
        try:
            stores = read(without, row_type)
        except UnknownColumns:
            if not isinstance(with_run_s_columns, UnknownColumns):
                raise
            fix = "The run was trained with that column. Add it, or name others with --prompt and --answer."
            raise UnknownColumns(with_run_s_columns.place, with_run_s_columns.cause, fix) from None
        columns = " | ".join(description for _, description in stores.tally.shapes)
        notices.insert(0, f"The data does not fit the run's columns, so it is read as: {columns}.")
        return stores


def rows_for(target: Target, given: Data, row_type: RowType, progress: Progress, tools: Mapping[str, Any] = {}) -> Rows:
    """`tools` are as `tool_settings` gives them."""
    prompting = target.prompting
    if not given.sources:
        held_out = records.held_out_of(target.run, target.model_spec, progress) if target.run else ()
        if not held_out:
            raise InputError(short_path(target.name), "has no held-out rows of its own.", "Name a data file after it.")
        idle = sorted(given.model_fields_set - {"sources", "task"})
        notices = [f"data.{key} has no effect on the run's held-out rows, which are kept as tokens." for key in idle]
        kept, decoder = records.kept_eval_set(target.run), Decoder(prompting, target.model_spec.vocabulary)
        task = kept.task if kept and not given.task else task_of(held_out, decoder, given.task)
        return Rows(held_out, task, notices)
    stores = _read(target, given, row_type, progress, notices := [], tools)
    answers = answers_in(stores, stores.tally)
    task = choose_task(answers, stores.settings.task, prompting.task)
    if target.model_spec.is_encoder and prompting.task and task.kind != prompting.task.kind:
        cause = f"its answers are read as {task.description}, and this encoder gives {prompting.task.description}."
        raise InputError(short_path(given.sources[0].path), cause, "Name the right column with --answer.")
    task = Tokens() if answers.form == "answers" and not prompting.answers_prompts else task
    return Rows(Selection.whole(stores), task, list(dict.fromkeys(notices + stores.tally.messages())))


def eval_set_for(target: Target, rows: Rows, budget: AnswerBudget) -> EvalSet:
    decoder, trained = Decoder(target.prompting, target.model_spec.vocabulary), records.kept_split(target.run).trained
    eval_set = build_eval_set(rows.task, rows.groups, decoder, trained, budget)
    eval_set.training_rows = records.training_rows_of(target.run)
    return eval_set


def _toolbox(target: Target, data: Data, options: EvalOptions) -> Toolbox | None:
    """The run's own tools are code, and so have to be named again."""
    stage, named = last_stage(target), options.episodes
    own = stage.episodes if stage.objective == "grpo" else Episodes()
    if not named.are_on:
        if own.are_on and not (options.rewards or options.metric or options.extract or options.save):
            flags = " ".join(f"{FLAGS[key]} {shlex.quote(given)}" for key, given, _ in named_in(own))
            raise InputError(cause="The run's own tools are not run unasked.", fix=f"To use them, add: {flags}")
        return None
    settings = own.replace(**{key: getattr(named, key) for key in ("tools", "environment", *named.model_fields_set)})
    longest = with_lengths(_as_in_training(target, data)[0], target.model_spec, []).max_length
    return target.toolbox(settings, longest)


def _rows_to_read_again(target: Target, data: Data, has_tools: bool) -> Data:
    """A run's held-out tokens have the tools that it was trained with written into them, or none."""
    if data.sources or target.run is None or not (has_tools or last_stage(target).episodes.are_on):
        return data
    path = target.run.path / "held_out.jsonl"
    return data.replace(sources=(Source(path=str(path)),)) if path.exists() else data


def _reward_function(
    target: Target, rows: Rows, options: EvalOptions, toolbox: Toolbox | None
) -> RewardFunction | None:
    """The run's own rewards are used again only if that runs no code and calls no server."""
    if rows.task.form != "prompts":
        return None
    stage, named = last_stage(target), tuple(options.rewards)
    if not named and any(map(reaches_out, stage.rewards.use)):
        flags = " ".join(f"--reward {shlex.quote(name)}" for name in stage.rewards.use)
        raise InputError(cause="The run's own rewards are not run unasked.", fix=f"To use them, add: {flags}")
    settings = stage.rewards
    if named not in ((), settings.use):
        settings = Rewards(use=named, criteria=settings.criteria)
    settings = with_fitting_reward(settings, prompts_in(rows.groups), toolbox)
    return RewardFunction(settings, options.max_new_tokens or stage.sampling.max_new_tokens, toolbox).load()


def _metric(target: Target, options: EvalOptions, rows: Rows) -> Metric | None:
    """So is its own metric."""
    trained = last_stage(target).eval.metric if rows.task.form == "answers" else None
    if trained and trained not in built_in_metrics() and not options.metric:
        rows.warnings.append(f"The run's own metric is not run unasked. To use it: --metric {shlex.quote(trained)}")
        return None
    return metric_named(options.metric or trained)


def _require_fitting_options(form: str, options: EvalOptions) -> None:
    if options.rewards and form != "prompts":
        raise InputError("--reward", "needs rows, and this run keeps only its held-out tokens.", "Name a data file.")
    if form == "prompts" and (options.metric or options.extract or options.save):
        cause = "Rewards are scored on prompts, and --metric, --extract and --save on rows with answers."
        raise InputError(cause=cause, fix="Use one kind, and name a data file for it.")
    if form == "feedback" and (options.generate or options.metric):
        cause = "Feedback is scored by preference accuracy, and not by generated answers or a --metric."
        raise InputError(cause=cause, fix="Leave those options out, or give rows with one answer each.")


def _starting_model(target: Target, form: str, longest: int) -> AbstractContextManager[Model]:
    """The base; or for feedback and rewards the weights that the stage began with, with any earlier adapter."""
    run, stage = target.run, 1
    if run:
        last, folder = max(1, len(run.recipe.stages)), target.folder.resolve()
        places = {run.path / "stages" / str(number): number for number in range(1, last)}
        places |= {each.path: each.stage for each in list_checkpoints(run.path)}
        stage = next((number for place, number in places.items() if folder.is_relative_to(place.resolve())), last)
    if run is None or form not in ("feedback", "prompts") or not (stage > 1 or run.recipe.model.start_from):
        target.speed_up(longest, with_base=True)
        return target.base()
    spec = target.first_model
    if stage > 1:
        spec = BaseModelSpec(name=str(run.path / "stages" / str(stage - 1)), trust_remote_code=spec.trust_remote_code)
    reference = Target(spec, target.runtime)
    reference.speed_up(longest, with_base=False)
    return nullcontext(reference.model)


def _picked(text: str, pattern: re.Pattern[str]) -> str | None:
    """The last match's first group. 1,000 and 1000.0 are one number."""
    if not (matches := list(pattern.finditer(text))):
        return None
    part = (matches[-1][1 if pattern.groups else 0] or "").strip()
    if re.fullmatch(r"-?(\d+|\d{1,3}(,\d{3})+)(\.\d*)?", part):
        part = part.replace(",", "")
        return part.rstrip("0").rstrip(".") if "." in part else part
    return part


def is_right(answer: str, expected: str, pattern: re.Pattern[str] | None) -> bool:
    if pattern is None:
        return answer == expected
    picked, wanted = _picked(answer, pattern), _picked(expected, pattern) or _picked(expected, re.compile("(?s).+"))
    return picked is not None and picked == wanted


def _whole_answers(answerer: Answerer, rows: Rows, eval_set: EvalSet, outputs: Outputs, most: int | None) -> list[str]:
    """For `--generate`: an answer to every example's last prompt. Those that have ended are not written again."""
    pairs = list(map(split_at_answer, examples_of(rows.groups)))
    limit = most or min(1024, max(len(answer) for _, answer in pairs) * 3 // 2 + 8)
    rows_asked = zip(eval_set.questions, outputs.answers, outputs.ended, strict=True)
    known = {tuple(question.prompt): answer for question, answer, ended in rows_asked if ended or most}
    left = list({tuple(prompt) for prompt, _ in pairs} - known.keys())
    known |= zip(left, answerer.finish([answerer.job(prompt, limit) for prompt in left]), strict=True)
    return [known[tuple(prompt)] for prompt, _ in pairs]


def _save_answers(path: Path, texts: Sequence[Sequence[str]], answers: list[list[str]], options: EvalOptions) -> None:
    lines = []
    for (prompt, expected), answer, *base in zip(texts, *answers, strict=True):
        record = {"prompt": with_names(prompt), "expected": expected, "answer": answer}
        more = {"right": is_right(answer, expected, options.extract)} | ({"base_answer": base[0]} if base else {})
        lines.append(json.dumps(record | more, ensure_ascii=False) + "\n")
    write_atomically(path, "".join(lines))


def _why_it_fails(report: EvaluationReport, answered: BeforeAndAfter, threshold: float) -> str | None:
    if "task" not in report:
        return "these rows give no score"
    if not (score := report["task"]["after"]) >= threshold:
        is_percent = 0 <= score <= 1 and 2 <= threshold <= 100
        return f"the score is {score:.4g}" + f" (write {threshold:g}% as {threshold / 100:g})" * is_percent
    if damage(*answered):
        return "the model is broken"
    if threshold > 0 and answered.eval_set.is_all_trained:
        return "the model was trained on every one of these rows. Name a file of other rows"
    return None


def _with_gate(report: EvaluationReport, answered: BeforeAndAfter, threshold: float | None) -> EvaluationReport:
    if threshold is None:
        return report
    cause = _why_it_fails(report, answered, threshold)
    return {**report, "passed": False, "failed_since": cause} if cause else {**report, "passed": True}


def _cross_validated(target: Target, options: EvalOptions, metric: Metric | None) -> EvaluationReport | None:
    """The run's own verdict again, if its model has seen all of its rows and the folds' models are gone."""
    run = target.output_of
    if not (run and (answered := records.kept_answers(run)) and answered.eval_set.folds):
        return None
    if options.generate:
        raise InputError(short_path(target.name), "was trained on all of its own rows.", "Name a data file after it.")
    outcome, answered = run.record["stages"][-1], answered if options.with_base else answered._replace(before=None)
    facts = {"data": "the run's rows, by cross-validation", "warnings": [], "worst": outcome.get("worst", [])}
    report = cast(EvaluationReport, {**(outcome["after"] or {}), **facts, **assess(answered, metric)})
    return cast(EvaluationReport, finite(_with_gate(report, answered, options.fail_under)))


def answerer_of(
    target: Target, rows: Rows, progress: Progress, reward: RewardFunction | None = None
) -> tuple[AnyAnswerer, list[str]]:
    """The target, loaded to answer these rows, and notices."""
    if target.model_spec.is_encoder:
        encoder = target.load_encoder()
        return EncoderAnswerer(encoder, target.prompting), encoder.notices
    notices = target.speed_up(_longest(rows, reward), with_base=False)
    if target.model_spec.vision:
        target.model.tower.writes_cache = True
    return Answerer(target.model, target.prompting, reward, progress), notices


def _longest(rows: Rows, reward: RewardFunction | None) -> int:
    if reward and reward.toolbox:
        return reward.toolbox.most_tokens
    return max(map(len, examples_of(rows.groups))) + (reward.most_tokens if reward else 0)


@contextmanager
def _starting_answerer(
    target: Target, rows: Rows, progress: Progress, reward: RewardFunction | None
) -> Iterator[AnyAnswerer]:
    prompting = replace(target.prompting, calibration=None)
    if target.model_spec.is_encoder:
        yield EncoderAnswerer(target.load_encoder(base=True), prompting)
        return
    with _starting_model(target, rows.task.form, _longest(rows, reward)) as model:
        yield Answerer(model, prompting, reward, progress)


def evaluate_target(target: Target, data: Data, options: EvalOptions, progress: Progress) -> EvaluationReport:
    if options.rewards:
        target.require_language_model("be scored by --reward")
    toolbox = _toolbox(target, data, options)
    row_type = "prompts" if options.rewards or toolbox else objective_of(last_stage(target)).spec.row_type
    if (
        row_type == "prompts"
        and not (options.rewards or toolbox)
        and (options.metric or options.extract or options.save)
    ):
        row_type = "demonstrations"
    read = _rows_to_read_again(target, data, bool(toolbox)) if row_type == "prompts" else data
    rows = rows_for(
        target, read, row_type, progress, tool_settings(toolbox.settings, toolbox.definitions) if toolbox else {}
    )
    _require_fitting_options(form := rows.task.form, options)
    reward, metric = _reward_function(target, rows, options, toolbox), _metric(target, options, rows)
    if target.model_spec.is_encoder and not data.sources and (kept := _cross_validated(target, options, metric)):
        return kept
    eval_set = eval_set_for(target, rows, AnswerBudget(limit=reward.most_tokens) if reward else options.budget)
    require_something_to_score(metric or rows.task.metric, eval_set.expected)
    decoder = Decoder(target.prompting, target.model_spec.vocabulary)
    texts = list(map(decoder.texts, rows.groups)) if options.generate and not reward else []
    if options.extract and (unmatched := sum(not options.extract.search(row.answer) for row in texts)):
        rows.warnings.append(f"--extract finds nothing in {unmatched:,} expected answers, which are compared whole.")
    whole_answers: list[list[str]] = []

    def run(answerer: AnyAnswerer, name: str, after: Outputs | None = None) -> tuple[ScoreSummary, Outputs, Scores]:
        scores = answerer.score(rows.groups, counting(progress, f"Scoring the {name}", len(rows.groups)))
        outputs = None
        is_slow = isinstance(answerer, Answerer) and len(eval_set.questions) > 2 * START_SAMPLE
        if after and form == "answers" and is_slow and not (texts or metric):
            # A base model that is far behind need not answer every row, which would take most of the time.
            keys = set(sorted({each.key for each in eval_set.questions})[:START_SAMPLE])
            places = [at for at, each in enumerate(eval_set.questions) if each.key in keys]
            sample = answerer.prompted(eval_set, answerer.outputs(eval_set, scores, places))
            outputs = sample if is_far_behind(BeforeAndAfter(eval_set, sample, after)) else None
        if outputs is None:
            outputs = answerer.outputs(eval_set, scores)
            outputs = answerer.prompted(eval_set, outputs) if after else outputs
        summary = scores.summary()
        if texts:
            if isinstance(answerer, Answerer):
                whole_answers.append(_whole_answers(answerer, rows, eval_set, outputs, options.max_new_tokens))
            elif isinstance(scores, HeadScores):
                whole_answers.append([each.answer for each in scores.decisions])
            pairs = zip(whole_answers[-1], texts, strict=True)
            right = sum(is_right(answer, row.answer, options.extract) for answer, row in pairs)
            summary |= {"answer_match": right / len(texts), "answer_match_interval": wilson_interval(right, len(texts))}
        return summary, answerer.with_general_answers(outputs), scores

    progress("Loading the model")
    tuned, notices = answerer_of(target, rows, progress, reward)
    rows.warnings.extend(notices)
    (summary, after, scores), before = run(tuned, "model"), None
    names = ", ".join(Path(source.path).name for source in data.sources) or "the run's held-out rows"
    report: EvaluationReport = {**summary, "data": names, "warnings": rows.warnings}
    if eval_set.trained_rows:
        report["trained_rows"] = eval_set.trained_rows
    if form in ("answers", "plain text"):
        answers = dict(enumerate(whole_answers[0])) if texts else eval_set.answers_by_example(after)
        report["worst"] = worst_examples(rows.groups, scores, decoder, answers)
    if options.with_base and target.has_base:
        with _starting_answerer(target, rows, progress, reward) as starting:
            report["base"], before, _ = run(starting, "base model", after)
    if options.save:
        _save_answers(options.save, texts, whole_answers, options)
    progress("Comparing with baselines")
    caveats = records.caveats_of(target.run) if target.run and not data.sources else []
    if data.sources and (learnt := target.prompting.task) and learnt.kind == rows.task.kind:
        caveats += unknown_labels(learnt, eval_set)
    if form == "answers" and target.is_adapter and last_stage(target).model.start_from:
        caveats.append(Reason("base_model", "The starting model here is the base model, and not the earlier run"))
    if eval_set.has_pictures:
        eval_set = with_tower_baseline(eval_set, target.model.tower)
    else:
        eval_set = with_embeddings_baseline(eval_set, target.prompting.columns, find_device(target.runtime.device))
    answered = BeforeAndAfter(eval_set, before, after)
    assessment = assess(answered, metric, caveats, None, records.advice_on_forgetting(target.run))
    rows.warnings.extend([] if assessment else [NOTHING_TO_COMPARE])
    if data.sources and "acceptable" in assessment.get("task", {}) and (promised := _promised_thresholds(target)):
        assessment["task"]["at_run_thresholds"] = at_thresholds(eval_set, after, promised)
    if eval_set.trained_rows and "verdict" not in assessment:  # A verdict says this itself.
        trained = counted(eval_set.trained_rows, "row")
        every_row = "The model was trained on every one of these rows, so the score says nothing about new ones."
        rows.warnings.append(
            every_row if eval_set.is_all_trained else f"The score leaves out {trained} of its training data."
        )
    report = finite(_with_gate({**report, **assessment}, answered, options.fail_under))
    _add_to_report(target, data, report)
    return report


def _promised_thresholds(target: Target) -> list[Acceptable]:
    with suppress(InputError):  # A damaged result is named where the report is updated.
        if run := target.output_of:
            return run.result.get("task", {}).get("acceptable", [])
    return []


def _add_to_report(target: Target, data: Data, report: EvaluationReport) -> None:
    if (run := target.output_of) is None:
        return
    try:
        (run.path / "evaluations").mkdir(exist_ok=True)
        write_json(run.path / "evaluations" / f"{digest(data.model_dump())[:12]}.json", {"version": 1, **report})
        write_report(run)
    except (OSError, InputError) as error:
        cause = explain_os_error(error) if isinstance(error, OSError) else error
        report["warnings"].append(f"The run's report could not be updated. {cause}")


def evaluate_gguf(file: Path, data: Data, options: EvalOptions, progress: Progress) -> EvaluationReport:
    """llama.cpp gives answers but no loss, so only the task is scored."""
    llama_cpp.require_installed(str(file))
    require("gguf", "Reading a GGUF file", "gguf")
    if not data.sources:
        raise InputError(short_path(file), "has no held-out rows of its own.", "Name a data file after it.")
    if options.extract or options.save:
        raise InputError(short_path(file), "takes neither --extract nor --save.", "Use --metric, or evaluate its run.")
    metric = metric_named(options.metric)
    try:
        tokenizer = AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
    except Exception as error:  # The file format and each tokenizer class raise their own.
        raise InputError(short_path(file), f"its tokenizer cannot be read ({first_line(error)}).") from None
    vocabulary = Vocabulary(tokenizer, len(tokenizer))
    stores = read_eval_rows(with_sources(resolve_data(data, None), data.sources, data.split), vocabulary, progress)
    if (task := choose_task(answers_in(stores, stores.tally), data.task)).form != "answers":
        raise InputError(short_path(file), "can be scored only on prompts with answers.", "Evaluate its run instead.")
    prompting = Prompting.for_chat(vocabulary)
    eval_set = build_eval_set(task, Selection.whole(stores), Decoder(prompting, vocabulary), keys_of(), options.budget)
    with llama_cpp.serving(file, eval_set.questions) as server:
        outputs = llama_cpp.answers(server, eval_set.questions, vocabulary.decode, prompting.stop_tokens, progress)
    names = ", ".join(Path(source.path).name for source in data.sources)
    facts = {"examples": len(eval_set.items), "data": names, "warnings": stores.tally.messages()}
    answered = BeforeAndAfter(eval_set, None, outputs)
    return _with_gate(cast(EvaluationReport, facts | dict(assess(answered, metric))), answered, options.fail_under)
