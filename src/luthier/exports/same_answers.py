"""Whether what ships answers as the run did."""

from pathlib import Path

from luthier.errors import RunError
from luthier.evaluation import llama_cpp
from luthier.evaluation.run_answers import kept_exam, kept_sitting
from luthier.evaluation.sitting import Examiner
from luthier.generation.target import Target
from luthier.hardware.memory import memory_in_use, memory_limit
from luthier.recipe.schema import BaseModelSpec
from luthier.runs.results import ExportReport

MOST_ROWS, MOST_TOKENS, FEW_ALIKE = 32, 1000, 0.8


def _fits(exported: Target, folder: Path) -> bool:
    """In fp32, which it may be widened to."""
    _, runtime, device, _ = exported.way_to_load()
    needed = 3 * sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return needed < memory_limit(runtime, device) - memory_in_use(device)


def with_answers_checked(target: Target, report: ExportReport) -> ExportReport:
    """The report of a merged or GGUF export, with how many of the run's held-out answers it repeats."""
    run = target.run if target.run and target.folder == target.run.output else None
    exam, sitting = (kept_exam(run), kept_sitting(run, "end")) if run else (None, None)
    if not (exam and sitting and exam.questions):
        return report
    count = min(MOST_ROWS, max(4, MOST_TOKENS // max(each.limit for each in exam.questions)))
    step = -(-len(exam.questions) // count)
    questions, expected, warnings = exam.questions[::step], sitting.answers[::step], report.get("warnings", [])
    try:
        if "file" in report:
            if not llama_cpp.is_installed():
                raise RunError("llama.cpp's llama-server is not on the PATH.")
            decode, stops = target.blueprint.vocabulary.decode, target.prompting.stop_tokens
            found = llama_cpp.gguf_answers(Path(report["file"]), questions, decode, stops, lambda _: None)
        else:
            exported = Target(
                BaseModelSpec(name=report["out"], trust_remote_code=target.blueprint.spec.trust_remote_code)
            )
            if not _fits(exported, Path(report["out"])):
                raise RunError("it does not fit into this machine's memory.")
            exported.speed_up(max(len(each.prompt) + each.limit for each in questions), with_base=False)
            found = Examiner(exported.model, exported.prompting).answer(questions)
    except RunError as error:
        return {**report, "not_compared": str(error)}
    same = sum(first == second for first, second in zip(found.answers, expected, strict=True))
    if same < FEW_ALIKE * len(expected) and exam.kind in ("labels", "json", "tool_calls"):
        warnings = [
            *warnings,
            "Many of its answers differ from the run's. Score it with luthier eval, or keep more bits.",
        ]
    return {**report, "same_answers": same, "compared_answers": len(expected), "warnings": warnings}
