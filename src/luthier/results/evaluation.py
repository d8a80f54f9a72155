"""`luthier eval`."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from luthier.data.corpus import read_held_out, with_sources
from luthier.data.example import Example
from luthier.data.store import Progress
from luthier.data.stored import Selection
from luthier.display import counting, short_path
from luthier.errors import InputError, explain_os_error
from luthier.model.lengths import with_lengths
from luthier.model.root import Model
from luthier.objectives.sft import Supervised
from luthier.recipe.schema import Data
from luthier.recipe.stages import split_stages
from luthier.results import mistakes
from luthier.results.held_out import held_out_of
from luthier.results.samples import last_message, split_at_answer
from luthier.results.scoring import Scores, score_examples, wilson_interval
from luthier.results.target import Target
from luthier.runs.events import finite
from luthier.runs.report import write_report
from luthier.storage import cache_folder, digest, write_atomically, write_json

FROM_THE_RUN = ("system", "max_length", "text_length", "separators", "detection")
COLUMNS = ("prompt", "answer", "format")


@dataclass(frozen=True)
class Generation:
    max_new_tokens: int | None = None
    pattern: re.Pattern[str] | None = None
    save: Path | None = None


def _as_in_training(target: Target, given: Data) -> list[Data]:
    """The settings to try: with the run's column names, then without. What the user gave wins."""
    trained = split_stages(target.run.recipe)[-1].data if target.run else Data(system=target.prompting.system)
    inherited = {key: getattr(trained, key) for key in FROM_THE_RUN if key not in given.model_fields_set}
    if "max_length" in given.model_fields_set:
        inherited.pop("text_length", None)
    if target.prompting.template and not given.template:
        content = target.prompting.template.as_json()
        inherited["template"] = str(cache_folder("templates") / f"{digest(content)}.json")
        write_json(Path(inherited["template"]), content)
    columns = {} if set(COLUMNS) & given.model_fields_set else {key: getattr(trained, key) for key in COLUMNS}
    return [given.replace(**inherited, **columns), given.replace(**inherited)]


def _examples(target: Target, given: Data, progress: Progress) -> tuple[Sequence[Example], list[str]]:
    vocabulary = target.blueprint.vocabulary
    if not given.sources:
        held_out = held_out_of(target.run, vocabulary, progress) if target.run else ()
        if not held_out:
            raise InputError(f"{short_path(target.name)}: has no held-out rows of its own. Name a data file after it.")
        idle = sorted(given.model_fields_set - {"sources"})
        return held_out, [
            f"data.{key} has no effect on the run's held-out rows, which are kept as tokens." for key in idle
        ]

    def read(settings: Data) -> tuple[Selection, list[str]]:
        notices: list[str] = []
        settings = with_sources(with_lengths(settings, target.blueprint, notices), settings.sources, settings.split)
        examples = read_held_out(settings, vocabulary, progress)
        return examples, examples.stores.tally.messages() + notices

    with_columns, without = _as_in_training(target, given)
    try:
        return read(with_columns)
    except InputError:
        if with_columns == without:
            raise
        examples, warnings = read(without)
        columns = " | ".join(description for _, description in examples.stores.tally.shapes)
        return examples, [f"The data does not fit the run's columns, so it is read as: {columns}.", *warnings]


def _judge(
    model: Model,
    target: Target,
    examples: Sequence[Example],
    generation: Generation | None,
    progress: Progress,
    name: str,
) -> tuple[dict[str, Any], Scores, list[str] | None, list[bool]]:
    scores = score_examples(model, Supervised(), examples, counting(progress, f"Scoring the {name}", len(examples)))
    if generation is None:
        return scores.summary(), scores, None, []
    prompting, vocabulary = target.prompting, target.blueprint.vocabulary
    length = generation.max_new_tokens or min(
        1024, max(len(split_at_answer(each)[1]) for each in examples) * 3 // 2 + 8
    )
    answers = mistakes.answer_examples(
        model, prompting, examples, length, counting(progress, f"Answering with the {name}", len(examples))
    )
    expected = (mistakes.expected_answer(example, prompting, vocabulary) for example in examples)
    right = [mistakes.is_right(*pair, generation.pattern) for pair in zip(answers, expected, strict=True)]
    matches = {
        "answer_match": sum(right) / len(right),
        "answer_match_interval": wilson_interval(sum(right), len(right)),
    }
    return scores.summary() | matches, scores, answers, right


def evaluate_target(
    target: Target, data: Data, generation: Generation | None, with_base: bool, progress: Progress
) -> dict[str, Any]:
    examples, warnings = _examples(target, data, progress)
    prompting, vocabulary, with_base = target.prompting, target.blueprint.vocabulary, with_base and target.has_base
    if generation and generation.pattern:
        unmatched = sum(
            not generation.pattern.search(mistakes.expected_answer(each, prompting, vocabulary)) for each in examples
        )
        warnings += [f"--extract finds nothing in {unmatched:,} expected answers, which are compared whole."] * bool(
            unmatched
        )
    progress("Loading the model")
    warnings += target.speed_up(max(map(len, examples)), with_base=with_base)
    report, scores, answers, right = _judge(target.model, target, examples, generation, progress, "model")
    stages = target.run.record.get("stages") if target.run else None
    known = stages[-1].get("known_labels", []) if stages else []
    labels = mistakes.label_set(examples, prompting, vocabulary)
    if {mistakes.expected_answer(each, prompting, vocabulary) for each in examples[:50]} & set(known):
        labels = sorted({*labels, *known})
    progress("Looking at the mistakes")
    report |= mistakes.analyse(target.model, prompting, examples, scores, labels, answers, progress)
    base_answers = None
    if with_base:
        with target.base() as base:
            report["base"], _, base_answers, _ = _judge(base, target, examples, generation, progress, "base model")
    if generation and generation.save and answers:
        records = (
            {
                "prompt": last_message(split_at_answer(example)[0], prompting, vocabulary),
                "expected": mistakes.expected_answer(example, prompting, vocabulary),
                "answer": answers[index],
                "right": right[index],
                **({"base_answer": base_answers[index]} if base_answers else {}),
            }
            for index, example in enumerate(examples)
        )
        write_atomically(generation.save, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
    names = ", ".join(Path(source.path).name for source in data.sources) or "the run's held-out rows"
    report = finite(report | {"data": names, "warnings": warnings})
    _add_to_report(target, data, report)
    return report


def _add_to_report(target: Target, data: Data, report: dict[str, Any]) -> None:
    if target.run is None or target.folder != target.run.output:
        return
    try:
        (target.run.path / "evaluations").mkdir(exist_ok=True)
        write_json(target.run.path / "evaluations" / f"{digest(data.model_dump())[:12]}.json", {"version": 1, **report})
        write_report(target.run)
    except (OSError, InputError) as error:
        cause = explain_os_error(error) if isinstance(error, OSError) else error
        report["warnings"].append(f"The run's report could not be updated. {cause}")
