"""What a run keeps for its verdict and for the runs that go on from it, and the assessment that is made from that."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any
from zipfile import BadZipFile

import numpy as np

from luthier import migrations
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.feeds import Selection
from luthier.data.corpus.preparing import Corpus, prepare_corpus
from luthier.data.corpus.split import Split, keys_of
from luthier.data.pictures import Picture, find, pictures_of, remember, with_names
from luthier.data.rows import Tally
from luthier.data.writers import WRITERS, Sheet
from luthier.display import Progress, short_path
from luthier.errors import InputError
from luthier.evaluation.eval_set import Decoder
from luthier.evaluation.metrics import metric_named
from luthier.evaluation.verdict import NOTHING_TO_COMPARE, TRAIN_LESS, BeforeAndAfter, assess
from luthier.objectives.base.objective import data_of
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages
from luthier.runs.moves import run_holding, stages_now
from luthier.runs.run import ROWS_TO_CHECK, Run
from luthier.sequences.rows import Asked, Demonstration, Example, Group, Pair, Prompt, are_good, examples_of, prompts_in
from luthier.storage import atomic_file, read_stored, text_key, write_atomically, write_json
from luthier.tasks import load_task
from luthier.tasks.scores import Question
from luthier.tasks.task import EvalSet, Item, Outputs, Reason, TrainingRow
from luthier.weights.model_spec import ModelSpec


def save_arrays(path: Path, **arrays: Any) -> None:
    with atomic_file(path) as staging, staging.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


@contextmanager
def stored_arrays(path: Path) -> Iterator[Any]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            yield arrays
    except (ValueError, KeyError, EOFError, BadZipFile):
        raise InputError(short_path(path), "is damaged.", "Remove it, or name a data file to score on.") from None


def save_groups(path: Path, groups: Sequence[Group]) -> None:
    groups = list(groups)
    examples = examples_of(groups)
    save_arrays(
        path,
        tokens=np.concatenate([np.empty(0, np.int32), *(example.tokens for example in examples)]),
        weights=np.concatenate([np.empty(0, np.float32), *(example.weights for example in examples)]),
        ends=np.cumsum([len(example) for example in examples], dtype=np.int64),
        group_ends=np.cumsum([len(group.examples) for group in groups if isinstance(group, Pair)], dtype=np.int64),
        are_good=are_good(groups),
        asked=np.frombuffer(json.dumps([prompt.asked for prompt in prompts_in(groups)]).encode(), np.uint8),
        keys=np.array([group.key for group in groups], np.uint64),
    )


def load_groups(path: Path) -> list[Group]:
    with stored_arrays(path) as arrays:
        tokens, weights, ends = arrays["tokens"], arrays["weights"], arrays["ends"].tolist()
        group_ends, good = arrays["group_ends"].tolist(), arrays["are_good"].tolist()
        asked = json.loads(arrays["asked"].tobytes())
        keys = arrays["keys"].tolist() if "keys" in arrays else [0] * len(ends)
    examples = [Example(tokens[start:end], weights[start:end]) for start, end in pairwise([0, *ends])]
    if asked:
        return [Prompt.of(x.inputs, Asked(*row), key) for x, row, key in zip(examples, asked, keys, strict=True)]
    if group_ends:
        places = zip(pairwise([0, *group_ends]), keys, strict=False)
        return [Pair(tuple(examples[a:b]), tuple(good[a:b]), key=key) for (a, b), key in places]
    return [Demonstration((example,), key=key) for example, key in zip(examples, keys, strict=True)]


VERSION, MOST_LISTED, LAST_STEPS = 2, 100, 10
PICTURES, MOST_PICTURES_LISTED = "pictures", 20_000
PARENT = "parent-"
"""Before a record's name, for those on the task of the run that this one started from."""


def _path(run: Run, name: str) -> Path:
    return run.path / "answers" / f"{name}.json"


def keep(run: Run, name: str, record: EvalSet | Outputs) -> None:
    """`name` is "exam" for the eval set, and "start" or "end" for the outputs."""
    if run.writes:
        _path(run, name).parent.mkdir(exist_ok=True)
        content = asdict(record) | ({"task": record.task.stored()} if isinstance(record, EvalSet) else {})
        write_json(_path(run, name), {"version": VERSION, "record": content})


def keep_pictures(run: Run, corpus: Corpus) -> None:
    """Copies of the held-out ones. Of the others only where they are, for the baseline of a later evaluation."""
    if not corpus.tally.pictures:
        return
    (folder := run.path / PICTURES).mkdir(exist_ok=True)
    held_out = {each.key: each for example in examples_of(corpus.held_out) for each in pictures_of(example.tokens)}
    for picture in held_out.values():
        picture.copied_to(folder)
    listed = {picture.key: picture for picture in corpus.tally.pictures[:MOST_PICTURES_LISTED]} | held_out
    write_json(folder / "index.json", {"version": 1, "pictures": [each.stored() for each in listed.values()]})


def _find_pictures_again(run: Run) -> None:
    if not (path := run.path / PICTURES / "index.json").exists():
        return
    for picture in map(Picture.load, read_stored(path, "Restore it from a copy.")["pictures"]):
        if (own := path.with_name(picture.key)).exists():
            remember(replace(picture, source=own.absolute()))
        elif not find(picture.key):
            remember(picture)


def kept_eval_set(run: Run | None, prefix: str = "") -> EvalSet | None:
    if run is None or not (path := _path(run, f"{prefix}exam")).exists():
        return None
    _find_pictures_again(run)
    record = migrations.eval_set(read_stored(path, "Remove it."))
    for name, kind in (("items", Item), ("questions", Question), ("training_rows", TrainingRow)):
        record[name] = [kind(*each) for each in record[name]]
    record["task"] = load_task(record["task"])
    return EvalSet(**record)


def kept_outputs(run: Run, name: str) -> Outputs | None:
    return Outputs(**read_stored(_path(run, name), "Remove it.")["record"]) if _path(run, name).exists() else None


def kept_answers(run: Run, prefix: str = "") -> BeforeAndAfter | None:
    eval_set, after = kept_eval_set(run, prefix), kept_outputs(run, f"{prefix}end")
    return BeforeAndAfter(eval_set, kept_outputs(run, f"{prefix}start"), after) if eval_set and after else None


def keep_held_out(run: Run, groups: Sequence[Group], vocabulary: Vocabulary) -> None:
    """As tokens, for scoring them again whatever happens to the data, and as they were read, for people."""
    save_groups(run.held_out_path, groups)
    if isinstance(groups, Selection) and len(groups):
        rows = [
            groups.table.source_row(position) or json.dumps({"text": vocabulary.decode(group.examples[0].tokens)})
            for group, position in zip(groups, groups.positions[groups.starts], strict=True)
        ]
        write_atomically(run.path / "held_out.jsonl", "".join(f"{row}\n" for row in dict.fromkeys(rows)))


def keep_split(run: Run, split: Split) -> None:
    """Add to the keys that the run and its ancestors have trained on and held out."""
    if run.writes:
        split = kept_split(run).then(split) if run.split_path.exists() else split
        save_arrays(run.split_path, **split._asdict())


def kept_split(run: Run | None) -> Split:
    """A run of an earlier release has only the sample of training rows that its baselines used."""
    if run and run.split_path.exists():
        with stored_arrays(run.split_path) as arrays:
            return Split(arrays["trained"], arrays["held_out"])
    return Split(keys_of(text_key(row.message) for row in training_rows_of(run)))


def training_rows_of(run: Run | None) -> list[TrainingRow]:
    return eval_set.training_rows if (eval_set := kept_eval_set(run)) else []


def changed_data(stage: Recipe) -> str:
    """The cause to give for data whose fingerprint is not the run's."""
    names = ", ".join(short_path(source.path) for source in (*stage.data.sources, *stage.eval.data))
    misread = ", or the Luthier that began it misread that data" if stage.defaults == 1 else ""
    return f"its data ({names}) has changed since the run began{misread}."


def _read_again(stage: Recipe, model_spec: ModelSpec, progress: Progress) -> Corpus:
    return prepare_corpus(stage, data_of(stage, model_spec.context), model_spec.vocabulary, progress)


def held_out_of(run: Run, model_spec: ModelSpec, progress: Progress) -> Sequence[Group]:
    if run.held_out_path.exists():
        _find_pictures_again(run)
        return load_groups(run.held_out_path)
    stage = stages_now(run)[-1]
    corpus = _read_again(stage, model_spec, progress)
    if corpus.fingerprint != run.required_record["identity"][-1]["data"]:
        cause = f"{changed_data(stage)} A new hold-out would have trained rows in it."
        raise InputError(run.path.name, cause, "Restore the data, or name a file of other rows to score on.")
    return corpus.held_out


def inherited_split(run: Run, decoder: Decoder, model_spec: ModelSpec, progress: Progress, notices: list[str]) -> Split:
    """The split of a run to start from. If it kept none, all that its data files now hold counts as trained."""
    if run.split_path.exists():
        return kept_split(run)
    trained, held_out = kept_split(run).trained, keys_of()
    with suppress(InputError):
        held_out = keys_of(map(decoder.key, held_out_of(run, model_spec, progress)))
    try:
        *earlier, last = (_read_again(stage, model_spec, progress) for stage in stages_now(run))
        in_last = np.setdiff1d(keys_of(*last.split), held_out)
        trained = keys_of(trained, in_last, *(keys for corpus in earlier for keys in corpus.split))
    except InputError:
        notices.append(f"The data of {run.path.name} cannot be read, so it may have trained on some held-out rows.")
    return Split().then(Split(trained, held_out))


def _write_rows_to_check(run: Run, answered: BeforeAndAfter) -> None:
    eval_set, _, after = answered
    rows: list[tuple[Any, ...]] = [
        ("trained, and its label may be wrong", *eval_set.training_rows[row], likelier, round(margin, 2))
        for row, likelier, margin in eval_set.task.doubts(eval_set)[:MOST_LISTED]
    ]
    answers = zip(eval_set.questions, after.answers, strict=True)
    doubted = {row[1] for row in rows}  # With cross-validation, a row is both trained and scored.
    missed = [(x, answer) for x, answer in answers if not eval_set.task.is_right(answer, x.expected)]
    missed = [(x, answer) for x, answer in missed if x.message not in doubted]
    for each, answer in sorted(missed, key=lambda pair: -after.losses[pair[0].number])[:MOST_LISTED]:
        loss = round(after.losses[each.number], 2)
        rows.append(("held out, and answered otherwise", with_names(each.message), each.expected, answer, loss))
    columns = ["row", "prompt", "answer_in_data", "other_answer", "doubt"]
    sheet = Sheet(columns, lambda: (dict(zip(columns, row, strict=True)) for row in rows))
    if rows:
        with atomic_file(run.path / ROWS_TO_CHECK) as staging:
            WRITERS[".csv"](staging, sheet, Tally())


def note_rows_known_to_teacher(run: Run, eval_set: EvalSet) -> None:
    """Before training, and in the run's own record, since the teacher's run may be moved or deleted."""
    teacher = run.last_stage.teacher
    if teacher is None or teacher.is_remote:
        return
    with suppress(InputError, OSError):
        if taught_by := run_holding(Path(teacher.name)):
            were_trained = np.isin(keys_of(item.key for item in eval_set.items), kept_split(taught_by).trained)
            run.update_record(rows_known_to_teacher=int(were_trained.sum()))


def caveats_of(run: Run) -> list[Reason]:
    """About its own held-out rows."""
    caveats, advice = [], "Score other rows with luthier eval."
    if run.last_stage.eval.chooses_a_step and not run.record.get("validation_rows"):
        finding = "These rows also chose the checkpoint, which flatters it a little"
        caveats.append(Reason("chose_checkpoint", finding, advice))
    if known := run.record.get("rows_known_to_teacher"):
        finding = f"Its teacher was trained on {known:,} of these rows, which may flatter it"
        caveats.append(Reason("teacher_knew_rows", finding, advice))
    return caveats


def _last_training_loss(run: Run) -> float | None:
    """Up to the step that was kept, and only where it is the same kind of loss as on the held-out rows."""
    recipe = run.last_stage
    if recipe.objective_name != "sft" or recipe.teacher:
        return None
    stages = run.record["stages"]
    kept = stages[-1]["kept_step"]
    steps = (each for each in run.events("step") if each["stage"] == len(stages))
    losses = [each["loss"] for each in steps if kept - LAST_STEPS < each["step"] <= kept]
    return fmean(losses) if losses and None not in losses else None


def advice_on_forgetting(run: Run | None) -> str:
    stage = run.last_stage if run else Recipe()
    if stage.objective_name != "sft":
        return TRAIN_LESS
    return f"If you need them, train with --replay {min(0.9, 0.1 + 2 * (stage.training.replay or 0)):g}."


def assess_run(run: Run) -> None:
    """It needs no weights, and follows the saving of the output, so that a user's metric cannot lose a run."""
    if (answered := kept_answers(run)) is None:
        return
    run.begin_phase("Comparing with baselines")
    stages, form = split_stages(run.recipe), answered.eval_set.task.form
    caveats, loss = caveats_of(run), _last_training_loss(run)
    if form in ("feedback", "prompts") and len(stages) > 1:
        caveats.append(Reason("last_stage", "The starting model is the one that the last stage began with"))
    named, parent, advice = stages[-1].eval.metric, kept_answers(run, PARENT), advice_on_forgetting(run)
    try:
        assessment = assess(answered, metric_named(named if form == "answers" else None), caveats, parent, advice, loss)
    except InputError as error:
        run.notify(str(error))
        failure = Reason("metric_failed", "--metric failed, so this is the task's usual score")
        assessment = assess(answered, None, [failure, *caveats], parent, advice, loss)
    run.update_record(assessment=assessment)
    if not assessment:
        run.notify(NOTHING_TO_COMPARE)
    if form == "answers":
        _write_rows_to_check(run, answered)
