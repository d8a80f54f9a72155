"""Whether what ships answers as the run did, when it is prompted through its own files as any other tool would."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer

from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.store import for_source, with_sources
from luthier.data.pictures import pictures_of
from luthier.data.rows import Tally
from luthier.data.samples import Conversation, Feedback, OpenPrompt, Sample, Turn, as_messages
from luthier.data.sources.files import find_files
from luthier.errors import InputError, RunError, first_line
from luthier.evaluation import llama_cpp
from luthier.evaluation.answering import Answerer
from luthier.evaluation.llama_cpp import Chat
from luthier.evaluation.records import kept_answers
from luthier.generation.jobs import Job
from luthier.generation.target import Target
from luthier.hardware.devices import memory_in_use, memory_limit
from luthier.model.building import build_frozen
from luthier.model.probe import choose_fast_paths
from luthier.objectives.base.objective import data_of
from luthier.recipe.schema import BaseModelSpec
from luthier.runs.moves import stages_now
from luthier.runs.results import ExportReport
from luthier.runs.verdict_wording import score_text
from luthier.storage import read_json
from luthier.tasks import choose_task
from luthier.tasks.scores import Question
from luthier.tasks.task import Answers, EvalSet

MOST_ROWS_SEARCHED = 50_000


def _prompts_in(sample: Sample) -> Iterator[Conversation]:
    if isinstance(sample, OpenPrompt) and isinstance(sample.content, Conversation):
        yield sample.content
    elif isinstance(sample, Feedback):
        yield from _prompts_in(sample.sides[0])
    elif isinstance(sample, Conversation):
        for at, turn in enumerate(sample.turns):
            if at and turn.is_trained:
                yield Conversation(sample.turns[:at], sample.tools)


def _prompts_of_run(target: Target) -> Iterator[Conversation]:
    """Those of the data that its held-out rows came from, as far as that can still be read."""
    assert target.run is not None
    with suppress(InputError):
        data = data_of(stage := stages_now(target.run)[-1], None)
        data = with_sources(data, stage.eval.data or data.sources, None if stage.eval.data else data.split)
        for source in data.sources:
            files = find_files(source, Tally(), stream=data.stream, held_out=bool(stage.eval.data))
            reading = Reading.to_train(for_source(data, source, data.limit), target.model_spec.vocabulary)
            for row in islice(parse(files, reading, Tally()), MOST_ROWS_SEARCHED):
                for sample in row.samples:
                    yield from _prompts_in(sample)


def _as_sent(prompt: Conversation, system: str | None) -> Chat:
    """Without the run's system prompt, which the saved template has to supply."""
    first, *others = prompt.turns
    turns = others if (first.role, first.content) == ("system", system) and others else prompt.turns
    messages = as_messages(turns)
    for turn, message in zip(turns, messages, strict=True):
        if turn.reasoning:
            message["reasoning_content"] = turn.reasoning
    return Chat(messages, prompt.tools)


def chats_behind(questions: Sequence[Question], target: Target) -> list[Chat | None]:
    """`None` for a question that no chat is known to give, token for token."""
    prompting, vocabulary = target.prompting, target.model_spec.vocabulary
    lacking = {tuple(each.prompt) for each in questions}
    found: dict[tuple[int, ...], Chat] = {}

    def consider(prompt: Conversation) -> None:
        with suppress(InputError):
            if (tokens := tuple(prompting.tokens(prompt.turns, vocabulary, prompt.tools))) in lacking:
                lacking.remove(tokens)
                found[tokens] = _as_sent(prompt, prompting.system)

    for question in questions:
        consider(Conversation([Turn("user", question.message)]))
    if lacking and prompting.style == "chat":
        texts = "\0".join(map(vocabulary.decode, lacking))
        for prompt in _prompts_of_run(target):
            last = prompt.turns[-1]
            if last.role == "tool" or last.content.strip() in texts:  # Rendering every row would take much longer.
                consider(prompt)
            if not lacking:
                break
    return [found.get(tuple(each.prompt)) for each in questions]


MOST_ROWS, MOST_TOKENS = 32, 1000
"""Of the first look. If an answer differs there, all rows are answered."""
FEW_ALIKE = 0.8

Answering = Callable[[Sequence[Question], Sequence[Chat | None]], list[str]]
"""Answers questions, each from its chat if that is known and otherwise from its tokens."""


@contextmanager
def _in_llama_cpp(target: Target, file: Path, eval_set: EvalSet) -> Iterator[Answering]:
    if not llama_cpp.is_installed():
        raise RunError("llama.cpp's llama-server is not on the PATH.")
    decode, stops = target.model_spec.vocabulary.decode, target.prompting.stop_tokens
    vision = target.model_spec.vision
    ratio = vision.ratio if vision and eval_set.has_pictures else None  # A run on text needs no image processor.
    with llama_cpp.serving(file, eval_set.questions) as server:
        answers = partial(llama_cpp.answers, server, text_of=decode, stops=stops, picture_ratio=ratio)
        yield lambda questions, chats: answers(questions, chats=chats).answers


def _in_transformers(target: Target, folder: Path) -> Answering:
    trusts = target.model_spec.source.trust_remote_code
    exported = Target(BaseModelSpec(name=str(folder), trust_remote_code=trusts))
    # Plain PEFT puts an adapter on the base as that is stored, whatever it was rounded to in training.
    way = exported.way_to_load()._replace(quantization=None)
    needed = 3 * sum(file.stat().st_size for file in exported.model_spec.folder.glob("*.safetensors"))  # In fp32.
    if needed >= memory_limit(way.runtime, way.device) - memory_in_use(way.device):
        raise RunError("it does not fit into this machine's memory.")
    model = build_frozen(*way)
    choose_fast_paths(model, None)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
    stops = read_json(folder / "generation_config.json").get("eos_token_id") or []
    prompting = replace(exported.prompting, stop_tokens=tuple(stops if isinstance(stops, list) else [stops]))
    answerer = Answerer(model, prompting)
    vocabulary = exported.model_spec.vocabulary.with_chat_template(tokenizer.chat_template)

    def job(question: Question, chat: Chat | None) -> Job:
        if chat is None:
            return answerer.job(question.prompt, question.limit)
        if pictures_of(question.prompt):  # By the export's own template and processor.
            turns = [Turn(each["role"], each["content"]) for each in chat.messages]
            return answerer.job(
                vocabulary.encode(vocabulary.chat.render(turns, chat.tools, for_reply=True)), question.limit
            )
        try:
            prompt = tokenizer.apply_chat_template(chat.messages, tools=chat.tools or None, add_generation_prompt=True)
        except (TemplateError, TypeError) as error:
            raise RunError(f"its chat template refuses a held-out row ({first_line(error)}).") from None
        return answerer.job(prompt["input_ids"], question.limit)

    return lambda questions, chats: answerer.finish(list(map(job, questions, chats)))


def compared_answers(
    eval_set: EvalSet, questions: list[Question], ours: list[str], the_run_s: list[str], advice: str
) -> ExportReport:
    same = sum(map(eval_set.task.is_same, ours, the_run_s))
    report: ExportReport = {"same_answers": same, "compared_answers": len(ours), "warnings": []}
    expected = [each.expected for each in questions]
    if same == len(ours) or not any(expected):
        return report
    task = eval_set.task if eval_set.task.form == "answers" else choose_task(Answers(Counter(expected)))
    scores, run_scores = task.metric(questions, ours), task.metric(questions, the_run_s)
    report |= {"metric": task.metric.name, "score": scores.score, "run_score": run_scores.score}
    old, new = (score_text({"metric": task.metric.name}, each.score) for each in (run_scores, scores))
    change = f"{task.metric.title} goes from {old} to {new} on {len(scores):,} rows"
    if scores.minus(run_scores).is_loss:
        report["warnings"] = [f"The export is worse than the run. {change}. {advice}"]
    elif not task.scores_beginnings and same < FEW_ALIKE * len(ours) and scores.score < run_scores.score:
        report["warnings"] = [f"The export may be worse than the run. {change}, which are too few to tell. {advice}"]
    return report


def with_answers_checked(target: Target, report: ExportReport, path: Path) -> ExportReport:
    """The report, with how the GGUF file or the folder at `path` answers the run's held-out rows."""
    run = target.output_of
    if not (run and (kept := kept_answers(run)) and kept.eval_set.questions and target.prompting.answers_prompts):
        return report
    eval_set, _, outputs = kept
    if outputs.episodes:
        return {**report, "not_compared": "the run's answers are episodes. Score the export with luthier eval --tool."}
    count = min(MOST_ROWS, max(4, MOST_TOKENS // max(each.limit for each in eval_set.questions)))
    step, chats = -(-len(eval_set.questions) // count), chats_behind(eval_set.questions, target)
    try:
        with ExitStack() as stack:
            if path.is_file():
                answer = stack.enter_context(_in_llama_cpp(target, path, eval_set))
            else:
                answer = _in_transformers(target, path)
            found = answer(eval_set.questions[::step], chats[::step])
            if step > 1 and found != outputs.answers[::step]:
                step, found = 1, answer(eval_set.questions, chats)
    except RunError as error:
        return {**report, "not_compared": str(error)}
    advice = "Keep more bits, with --dtype fp32 or --quant F16; after QLoRA, ship the merged model."
    compared = compared_answers(eval_set, eval_set.questions[::step], found, outputs.answers[::step], advice)
    compared["through_template"] = sum(chat is not None for chat in chats[::step])
    compared["warnings"] += report.get("warnings", [])
    return report | compared
