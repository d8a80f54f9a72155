"""Rows that fill a prompt template, and pasted pairs."""

from typing import Any

from luthier.data.chat.format import ESCAPED
from luthier.data.chat.prompt_template import PromptTemplate
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.rows import BadRow, Drop, Tally, TrainedColumns, as_text
from luthier.data.samples import Conversation, MarkedText, Sample, Span, Turn
from luthier.data.shapes import columns, names
from luthier.data.shapes.advice import ambiguous
from luthier.data.shapes.dialogue import answer_text
from luthier.data.shapes.names import plain_name
from luthier.data.shapes.shape import Evidence, Fields, Shape, UnknownColumns, field, optional_text, text_field
from luthier.errors import InputError


def _answer_column(evidence: Evidence, variables: tuple[str, ...]) -> str:
    if evidence.settings.answer:
        return evidence.chosen(evidence.settings.answer, "--answer")
    for known in (names.CHOSEN, ("output",), ("completion",), names.ANSWERS, names.LABELS):
        found = [column for column in evidence.named(known) if column not in variables]
        if len(found) == 1:
            return found[0]
    cause = f"cannot tell which column answers the template. Found: {', '.join(evidence.columns)}."
    fix = "\nName it with --answer. Conversations need the chat template: leave out --template."
    raise UnknownColumns(evidence.file, cause, fix)


def _listed_variables(value: Any, variables: tuple[str, ...], tally: Tally) -> dict[str, str]:
    if isinstance(value, list) and len(value) <= len(variables):
        value = dict(zip(variables, value, strict=False))
    if not isinstance(value, dict) or not set(value) <= set(variables):
        raise BadRow(f"variables does not fit the template's variables ({', '.join(variables)}): {value!r:.60}")
    return {name: as_text(text, f"variables.{name}", tally) for name, text in value.items()}


def variable_columns(evidence: Evidence, template: PromptTemplate, answer: str) -> dict[str, str]:
    """The column that fills each of the template's variables."""
    sources = {name: column for name in template.variables if (column := evidence.first(plain_name(name)))}
    if "variables" not in evidence.columns and (evidence.settings.prompt or template.variables[0] not in sources):
        guessed = columns.guess_prompts(evidence, [answer])
        if evidence.settings.prompt and len(guessed) > len(template.variables):
            cause = f"names {len(guessed)} columns for {len(template.variables)} template variables."
            raise InputError("--prompt", cause, "Name one for each.", key="data.prompt")
        if evidence.settings.prompt or not sources or set(sources.values()) <= set(guessed):
            sources = dict(zip(template.variables, guessed, strict=False))
        if not sources:
            raise ambiguous(evidence, [], [answer], f" for the variables {', '.join(template.variables)}")
    context = evidence.first(*names.CONTEXTS)
    is_free = "input" in template.variables and "input" not in sources and not evidence.settings.prompt
    if is_free and context and context not in sources.values():
        sources["input"] = context
    return sources


def filled_prompt(
    template: PromptTemplate,
    sources: dict[str, str],
    system: str | None,
    fields: Fields,
    vocabulary: Vocabulary,
    tally: Tally,
) -> str:
    values = {name: optional_text(fields, column, tally) for name, column in sources.items()}
    if fields.get("variables") is not None:
        values |= _listed_variables(fields["variables"], template.variables, tally)
    if not "".join(values.values()).strip():
        raise Drop("no prompt")
    if (escaped := vocabulary.escape(values)) != values:
        tally.note(ESCAPED)
    return (f"{system}\n\n" if system else "") + template.fill(escaped)


def template_shape(evidence: Evidence, template: PromptTemplate) -> Shape:
    answer = _answer_column(evidence, template.variables)
    sources, system = variable_columns(evidence, template, answer), evidence.settings.system

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        if not (reply := answer_text(field(fields, answer), answer, tally)).strip():
            raise Drop("no answer")
        prompt = filled_prompt(template, sources, system, fields, evidence.vocabulary, tally)
        return [MarkedText(prompt + reply, [Span(len(prompt), len(prompt) + len(reply))])]

    filled = ", ".join(name if name == column else f"{name}: {column}" for name, column in sources.items())
    used = [*sources.values(), answer, "variables"]
    trained = TrainedColumns(list(sources.values()), answer, {column: name for name, column in sources.items()})
    description = f"template filled from {filled or 'variables'}, answer: {answer}"
    return Shape("template", description, used, convert, trained=trained)


def pasted_shape(evidence: Evidence) -> Shape:
    answer = _answer_column(evidence, ())
    system = [] if evidence.settings.system is None else [Turn("system", evidence.settings.system)]

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        variables = field(fields, "variables")
        variables = list(variables.values()) if isinstance(variables, dict) else variables
        texts = [
            as_text(text, "variables", tally) for text in (variables if isinstance(variables, list) else [variables])
        ]
        prompt, reply = "\n\n".join(text for text in texts if text.strip()), text_field(fields, answer, tally)
        if not reply.strip() or not prompt:
            raise Drop("no prompt" if reply.strip() else "no answer")
        return [Conversation([*system, Turn("user", prompt), Turn("assistant", reply)])]

    return Shape("pasted", "inputs with their outputs", ["variables", answer], convert)
