"""`--unlabelled`: the teacher answers prompts, and its answers become one more file to train on."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from luthier.data.chat.vocabulary import TextBytes, Vocabulary
from luthier.data.corpus.encoding import about
from luthier.data.corpus.preparing import Corpus, Lineage, prepare_corpus, read_prompts
from luthier.data.corpus.split import keys_of
from luthier.data.rows import Tally
from luthier.data.samples import Conversation, Turn, answered_row
from luthier.data.shapes.shape import UnknownColumns
from luthier.display import Progress, counted, short_path
from luthier.errors import InputError, blaming
from luthier.evaluation.eval_set import evenly, split_at_answer
from luthier.generation.completer import CachedTeacher, WantedAnswer
from luthier.generation.prompting import Prompting, reply_text
from luthier.generation.remote import Written
from luthier.recipe.resolved import ResolvedData, TaughtSource
from luthier.recipe.schema import Recipe, Source, Teacher
from luthier.sequences.rows import examples_of
from luthier.storage import cache_folder, digest, write_atomically
from luthier.tasks.task import Task
from luthier.weights.encoder_files import HEAD_FOLDER
from luthier.weights.origin import weights_folder

STAND_IN, KEY = "(the teacher's answer)", "teacher.unlabelled"


def _require_teachable(recipe: Recipe, teacher: Teacher) -> None:
    data = recipe.data
    obstacles = (
        (data.stream, "--stream"),
        (data.mixed, "sources' weights"),
        (data.sort_field, "--order by:FIELD"),
        (data.prompt_template, "a prompt template"),
    )
    for holds, what in obstacles:
        if holds and teacher.unlabelled:
            fix = "Write the answers with luthier generate, and train on that file."
            raise InputError("--unlabelled", f"does not go with {what}.", fix, key=KEY)
    if teacher.is_remote and (teacher.on_policy or not (teacher.unlabelled or teacher.answers)):
        cause = "is a server, which can write answers and cannot score any."
        fix = "Give it prompts with --unlabelled FILE" + (", and leave out --on-policy." if teacher.on_policy else ".")
        raise InputError(f"--teacher {teacher.name}", cause, fix, key="teacher.name")


def _prompts(
    recipe: Recipe, path: str, vocabulary: Vocabulary, known: Prompting | None, tally: Tally
) -> list[Conversation]:
    """By the labelled rows' columns if the file has them, and under their system prompt."""
    settings = recipe.data.replace(sources=(Source(path=path),), answer=None)
    if known is None:
        return read_prompts(settings, vocabulary, tally)
    settings = settings.replace(limit=None, subset=None, split=None, format="auto", header=None, prompt=None)
    try:
        found = Tally()
        prompts = read_prompts(settings.replace(prompt=",".join(known.columns.prompts) or None), vocabulary, found)
    except UnknownColumns:
        prompts = read_prompts(settings, vocabulary, found := Tally())
        if len(found.columns.prompts) < len(known.columns.prompts):
            own, needed = " + ".join(found.columns.prompts), " + ".join(known.columns.prompts)
            cause = f"has only {own}, and the data's prompts are made of {needed}."
            raise InputError(short_path(path), cause, "Give it the same columns.", key=KEY) from None
    tally.add(found)
    system = [] if known.system is None else [Turn("system", known.system)]
    return [each if each.turns[0].role == "system" else replace(each, turns=system + each.turns) for each in prompts]


def _not_in(labelled: Corpus, prompts: list[Conversation], tally: Tally) -> list[Conversation]:
    known = set(keys_of(labelled.table.index["key"], labelled.scorable.entries["key"]).tolist())
    new = [each for each in prompts if about(Conversation([*each.turns, Turn("assistant", "?")])).key not in known]
    if count := len(prompts) - len(new):
        tally.warn(f"{counted(count, 'unlabelled prompt')} left out, since the data has the answers.")
    if not new:
        raise InputError("--unlabelled", "has no prompt that the data lacks.", "Name other prompts.", key=KEY)
    return new


def _briefed(prompt: Conversation, briefing: str | None) -> Conversation:
    if briefing is None:
        return prompt
    own = [turn.content for turn in prompt.turns[:1] if turn.role == "system"]
    return Conversation([Turn("system", "\n\n".join([*own, briefing])), *prompt.turns[len(own) :]], prompt.tools)


def _usable(answers: Sequence[Written], labels: Sequence[str], tally: Tally) -> list[str | None]:
    spellings = {label.casefold().strip(" .\"'`*"): label for label in labels}

    def usable(written: Written) -> str | None:
        text = written.text if written.text in labels else spellings.get(written.text.casefold().strip(" .\"'`*"))
        if written.problem or not written.text:
            tally.drop("the teacher gave no answer", written.problem)
        elif not written.ended:
            tally.drop("the teacher's answer reached --max-new-tokens")
        elif labels and text is None:
            tally.drop("the teacher's answer is none of the labels", repr(written.text[:40]))
        else:
            return text or written.text
        return None

    kept = []
    for number, written in enumerate(answers, 1):
        tally.place = f"prompt {number:,}"
        kept.append(usable(written))
    return kept


def _stored(prompts: Sequence[Conversation], answers: Sequence[str | None]) -> Path:
    """Among the cached rows, which a run copies into itself."""
    rows = (answered_row(prompt, answer) for prompt, answer in zip(prompts, answers, strict=False) if answer)
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
    write_atomically(path := cache_folder("rows") / f"model-written-{digest(lines)[:12]}.jsonl", "".join(lines))
    return path


def _stand_ins(writer: CachedTeacher) -> Sequence[str]:
    """Answers of the teacher's own task, so that the plan is for that task."""
    target = writer.completer.target
    task = target.prompting.task if target and target.model_spec.is_encoder else None
    return [STAND_IN] if task is None else task.names or ["0", "0.5"]


def _teacher_answers(
    recipe: Recipe, vocabulary: Vocabulary, labelled: Corpus | None, progress: Progress, *, asks: bool
) -> tuple[Path, list[str]]:
    """The file, and notices. Unless it `asks`, answers of the labelled rows stand in, so that a plan costs nothing."""
    teacher, tally = recipe.teacher, Tally()
    assert teacher is not None and teacher.unlabelled is not None
    known = Prompting.of(recipe, vocabulary, labelled) if labelled else None
    if known and known.style not in ("chat", "encoder"):
        raise InputError("--unlabelled", "needs DATA with prompts and answers, and not plain text or ids.", key=KEY)
    with blaming(KEY):
        prompts = _prompts(recipe, teacher.unlabelled, vocabulary, known, tally)
        prompts = _not_in(labelled, prompts, tally) if labelled else prompts
    with blaming("teacher.name"):
        writer = CachedTeacher(teacher, recipe.runtime)
    name, stops = short_path(teacher.unlabelled), known.stop_tokens if known else ()
    labels = [reply_text(vocabulary, each, stops).strip() for each in known.labels(vocabulary)] if known else []
    if not asks:
        some = examples_of(evenly(labelled.in_file_order, 100)) if labelled else []
        stand_ins = cycle(
            [reply_text(vocabulary, split_at_answer(each)[1], stops) for each in some] or _stand_ins(writer)
        )
        said = f"The teacher will answer the {counted(len(prompts), 'prompt')} of {name}. Here, other text stands in."
        return _stored(prompts, [next(stand_ins) for _ in prompts]), [said, *tally.messages()]
    briefing, target = teacher.system, writer.completer.target
    if briefing is None and labels and not (target and target.prompting.task and target.prompting.task.choices):
        briefing = f"Classify the message. Answer with one of these labels, and nothing else: {', '.join(labels)}"
    wanted = [WantedAnswer(_briefed(each, briefing), recipe.sampling.max_new_tokens, labels) for each in prompts]
    with blaming("teacher.name"):
        written = writer.answers(wanted, progress)
    if teacher.on_policy:  # These answers are not trained on, so one that is cut off must not cost its prompt.
        written = [each._replace(ended=True) for each in written]
    answers = _usable(written, labels, tally)
    notices = [f"{name}: {message}" for message in tally.messages()] + writer.notices()
    if not any(answers):
        raise InputError(f"--unlabelled {name}", " ".join(["no answer can be trained on.", *notices]), key=KEY)
    said = f"The teacher has answered {sum(map(bool, answers)):,} of the {counted(len(prompts), 'prompt')} of {name}."
    if not (labelled or recipe.eval.data):
        said += " The held-out answers are its own too, so the verdict measures agreement with it."
    return _stored(prompts, answers), [said, *notices]


def _encoder_s_task(teacher: Teacher | None) -> Task | None:
    """`None` unless the teacher is an encoder that Luthier has trained."""
    with blaming("teacher.name"):
        folder = Path(weights_folder(teacher.name)) if teacher and not teacher.is_remote else None
        return Prompting.load(folder, TextBytes()).task if folder and (folder / HEAD_FOLDER).is_dir() else None


def with_writing_teacher(recipe: Recipe, *, for_encoder: bool = False) -> Recipe:
    """An encoder has no probabilities of tokens to give or to learn, so only written answers pass to or from one."""
    teacher = recipe.teacher
    if not (teacher and teacher.scores and (for_encoder or _encoder_s_task(teacher))):
        return recipe
    if teacher.alpha or teacher.on_policy or not (teacher.unlabelled or teacher.answers):
        cause = "To or from an encoder, a teacher can only pass on answers to new prompts."
        fix = "Give those with --unlabelled FILE, and leave out --alpha and --on-policy."
        raise InputError(cause=cause, fix=fix, key="teacher.name")
    return recipe.replace(teacher=teacher.replace(alpha=0.0))


def lineage_of_teacher(recipe: Recipe, lineage: Lineage) -> Lineage:
    """Where an encoder gives all the answers, its task is theirs."""
    return lineage if recipe.data.sources or lineage.task else lineage._replace(task=_encoder_s_task(recipe.teacher))


def with_answers(
    recipe: Recipe, data: ResolvedData, vocabulary: Vocabulary, progress: Progress, *, asks: bool
) -> tuple[Recipe, list[str]]:
    """The recipe with `teacher.answers` filled in where it has prompts to answer, and notices."""
    if (teacher := recipe.teacher) is None:
        return recipe, []
    _require_teachable(recipe, teacher)
    if teacher.answers:
        return recipe, [f"The teacher's answers are those in teacher.answers, {short_path(teacher.answers)}."]
    if not teacher.unlabelled:
        return recipe, []
    labelled = prepare_corpus(recipe, data, vocabulary, progress) if data.sources else None
    path, notices = _teacher_answers(recipe, vocabulary, labelled, progress, asks=asks)
    return recipe.replace(teacher=teacher.replace(answers=str(path))), notices


def lacks_answers(recipe: Recipe) -> bool:
    return bool(recipe.teacher and recipe.teacher.unlabelled and not recipe.teacher.answers)


def whole_corpus(
    recipe: Recipe, data: ResolvedData, vocabulary: Vocabulary, progress: Progress, lineage: Lineage
) -> Corpus:
    """The recipe's own rows, and any that its teacher answered."""
    if recipe.teacher and recipe.teacher.answers:
        data = data.replace(sources=(*data.sources, TaughtSource(path=recipe.teacher.answers)))
    try:
        return prepare_corpus(recipe, data, vocabulary, progress, lineage)
    except UnknownColumns as error:
        if not recipe.teacher or recipe.teacher.answers:
            raise
        fix = f"\n{error.fix}\nIf it holds only prompts, give it as --unlabelled FILE in place of DATA."
        raise UnknownColumns(error.place, error.cause, fix, key=error.key) from None
