"""Whether what ships answers as the run did, when it is prompted through its own files as any other tool would."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer

from luthier.errors import RunError, first_line
from luthier.evaluation import llama_cpp
from luthier.evaluation.chats import Chat, chats_behind
from luthier.evaluation.exam import Exam, Question, kind_of
from luthier.evaluation.metrics import USUAL, metric_named
from luthier.evaluation.run_answers import kept_exam, kept_sitting
from luthier.evaluation.sitting import Examiner
from luthier.evaluation.statistics import paired
from luthier.generation.target import Target
from luthier.hardware.memory import memory_in_use, memory_limit
from luthier.model.building import build_frozen
from luthier.model.probe import choose_fast_paths
from luthier.recipe.schema import BaseModelSpec
from luthier.runs.results import ExportReport
from luthier.runs.verdict_wording import TITLES
from luthier.storage import read_json

MOST_ROWS, MOST_TOKENS = 32, 1000
"""Of the first look. If an answer differs there, all rows are answered."""
FEW_ALIKE = 0.8

Answering = Callable[[Sequence[Question], Sequence[Chat | None]], list[str]]
"""Answers questions, each from its chat if that is known and otherwise from its tokens."""


@contextmanager
def _in_llama_cpp(target: Target, file: Path, exam: Exam) -> Iterator[Answering]:
    if not llama_cpp.is_installed():
        raise RunError("llama.cpp's llama-server is not on the PATH.")
    decode, stops = target.blueprint.vocabulary.decode, target.prompting.stop_tokens
    with llama_cpp.serving(file, exam.questions) as server:
        yield lambda questions, chats: llama_cpp.answers(server, questions, decode, stops, chats=chats).answers


def _in_transformers(target: Target, folder: Path) -> Answering:
    trusts = target.blueprint.spec.trust_remote_code
    exported = Target(BaseModelSpec(name=str(folder), trust_remote_code=trusts))
    # Plain PEFT puts an adapter on the base as that is stored, whatever it was rounded to in training.
    way = exported.way_to_load()._replace(quantization=None)
    needed = 3 * sum(file.stat().st_size for file in exported.blueprint.folder.glob("*.safetensors"))  # In fp32.
    if needed >= memory_limit(way.runtime, way.device) - memory_in_use(way.device):
        raise RunError("it does not fit into this machine's memory.")
    model = build_frozen(*way)
    choose_fast_paths(model, None)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
    stops = read_json(folder / "generation_config.json").get("eos_token_id") or []
    prompting = replace(exported.prompting, stop_tokens=tuple(stops if isinstance(stops, list) else [stops]))

    def prompted(question: Question, chat: Chat | None) -> Question:
        if chat is None:
            return question
        try:
            prompt = tokenizer.apply_chat_template(chat.messages, tools=chat.tools or None, add_generation_prompt=True)
        except (TemplateError, TypeError) as error:
            raise RunError(f"its chat template refuses a held-out row ({first_line(error)}).") from None
        return question._replace(prompt=list(prompt["input_ids"]))

    return lambda questions, chats: Examiner(model, prompting).answer(list(map(prompted, questions, chats))).answers


def _compared(exam: Exam, questions: list[Question], ours: list[str], the_run_s: list[str]) -> ExportReport:
    same = sum(first == second for first, second in zip(ours, the_run_s, strict=True))
    report: ExportReport = {"same_answers": same, "compared_answers": len(ours), "warnings": []}
    expected = [each.expected for each in questions]
    if same == len(ours) or not any(expected):
        return report
    kind = exam.kind if exam.kind in USUAL else kind_of(expected)
    metric = metric_named(USUAL[kind])
    scores, run_scores = metric(questions, ours), metric(questions, the_run_s)
    report |= {"metric": metric.name, "score": float(scores.mean()), "run_score": float(run_scores.mean())}
    change = f"{TITLES[metric.name]} goes from {run_scores.mean():.1%} to {scores.mean():.1%} on {len(ours):,} rows"
    advice = "Keep more bits, with --dtype fp32 or --quant F16; after QLoRA, ship the merged model."
    if paired(scores, run_scores).is_loss:
        report["warnings"] = [f"The export is worse than the run. {change}. {advice}"]
    elif kind != "text" and same < FEW_ALIKE * len(ours) and scores.mean() < run_scores.mean():
        report["warnings"] = [f"The export may be worse than the run. {change}, which are too few to tell. {advice}"]
    return report


def with_answers_checked(target: Target, report: ExportReport, path: Path) -> ExportReport:
    """The report, with how the GGUF file or the folder at `path` answers the run's held-out rows."""
    run = target.run if target.run and target.folder == target.run.output else None
    exam, sitting = (kept_exam(run), kept_sitting(run, "end")) if run else (None, None)
    if not (exam and sitting and exam.questions):
        return report
    count = min(MOST_ROWS, max(4, MOST_TOKENS // max(each.limit for each in exam.questions)))
    step, chats = -(-len(exam.questions) // count), chats_behind(exam.questions, target)
    try:
        with ExitStack() as stack:
            if path.is_file():
                answer = stack.enter_context(_in_llama_cpp(target, path, exam))
            else:
                answer = _in_transformers(target, path)
            found = answer(exam.questions[::step], chats[::step])
            if step > 1 and found != sitting.answers[::step]:
                step, found = 1, answer(exam.questions, chats)
    except RunError as error:
        return {**report, "not_compared": str(error)}
    compared = _compared(exam, exam.questions[::step], found, sitting.answers[::step])
    return {
        **report,
        **compared,
        "through_template": sum(chat is not None for chat in chats[::step]),
        "warnings": compared["warnings"] + report.get("warnings", []),
    }
