"""The model calls tools. A conversation is right if every turn has the calls that are due, and no others."""

import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from luthier.tasks.json_fields import Fields, leaves
from luthier.tasks.scores import Metric, row_by_row
from luthier.tasks.task import Answers, EvalSet, Outputs, Task

CALL_START = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')


def calls_in(text: str) -> Counter[tuple[str, Fields]]:
    """The name and arguments of each call that is written as JSON, whatever a template puts around it."""
    calls: Counter[tuple[str, Fields]] = Counter()
    end = 0
    while start := CALL_START.search(text, end):
        end = start.end()
        with suppress(ValueError, RecursionError):
            call, after = json.JSONDecoder().raw_decode(text, start.start())
            arguments = call.get("arguments", call.get("parameters"))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(call.get("name"), str) and isinstance(arguments, dict):
                calls[call["name"], frozenset(leaves(arguments))] += 1
                end = after
    return calls


def _tool_names(text: str) -> list[str]:
    return sorted(name for name, _ in calls_in(text).elements())


SAME_CALLS = row_by_row(lambda answer, expected: calls_in(answer) == calls_in(expected))
RIGHT_CALLS = Metric(
    "tool_calls", "The share of right calls", SAME_CALLS, combine=min, needs=(calls_in, "calls a tool")
)
RIGHT_NAMES = replace(RIGHT_CALLS, score_rows=row_by_row(lambda ours, theirs: _tool_names(ours) == _tool_names(theirs)))


@dataclass(frozen=True)
class ToolCalls(Task):
    kind = "tool_calls"
    title = "tool calls"
    rank = 20
    metrics = (RIGHT_CALLS,)
    scores_every_turn = True

    @classmethod
    def fits(cls, answers: Answers) -> bool:
        """A conversation with one call often has several answers without."""
        return answers.share(calls_in) >= 0.15

    @classmethod
    def objection(cls, answers: Answers) -> str | None:
        return None if answers.share(calls_in) else "no answer calls a tool."

    @property
    def reward(self) -> str:
        return "exact"

    def details(self, eval_set: EvalSet, before: Outputs | None, after: Outputs) -> dict[str, Any]:
        return {"right_name": RIGHT_NAMES(eval_set.questions, after.answers).score}


TASK = ToolCalls
