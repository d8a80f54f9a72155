"""Conversations that are stored as messages: one a row, or as a tree of replies."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from luthier.data.rows import BadRow, Drop, Row, Tally
from luthier.data.samples import Sample, Turn
from luthier.data.shapes import names
from luthier.data.shapes.dialogue import RowExtras, as_context
from luthier.data.shapes.shape import Evidence, Fields, Shape, field, has_content
from luthier.data.shapes.turns import CONTENT_KEYS, ROLE_KEYS, parse_turn, role_of, speaker_role
from luthier.data.shapes.values import is_false, is_true

REPLIES = "replies"


class MessageTable(NamedTuple):
    """The columns of a file that has one message a row."""

    speaker: str
    text: str
    identity: str
    """Of the message if there is a `parent`, and otherwise of its conversation."""
    parent: str | None

    def turn(self, fields: Fields) -> Fields:
        rest = {key: value for key, value in fields.items() if key not in self}
        return rest | {"role": fields.get(self.speaker), "content": fields.get(self.text)}


def _texts(evidence: Evidence, column: str) -> set[str]:
    return set(map(str, evidence.values(column)))


def find_message_table(evidence: Evidence) -> MessageTable | None:
    speaker, text = evidence.first(*ROLE_KEYS), evidence.first(*CONTENT_KEYS)
    if not (speaker and text and {"user", "assistant"} <= set(map(role_of, evidence.values(speaker)))):
        return None
    others = [column for column in evidence.columns if column not in (speaker, text)]
    unique = [column for column in others if len(_texts(evidence, column)) == len(evidence.rows)]
    for parent in (column for column in others if column not in unique and names.has_word(column, ("parent", "reply"))):
        if identity := max(
            unique, key=lambda each: len(_texts(evidence, each) & _texts(evidence, parent)), default=None
        ):
            return MessageTable(speaker, text, identity, parent)
    kinds = ("conv", "dialog", "chat", "thread", "session", "id")
    groups = [column for column in others if column not in unique and names.has_word(column, kinds)]
    groups.sort(key=lambda column: not names.has_word(column, kinds[:-1]))
    return MessageTable(speaker, text, groups[0], None) if groups else None


def _trees(rows: Iterable[Row], table: MessageTable) -> Iterator[Row]:
    """Gather the messages into trees. A reply may come before what it answers, so all are read first."""
    messages: dict[str, tuple[Row, Fields]] = {}
    for row in rows:
        identity = str(row.fields.get(table.identity))
        if row.problem or identity in messages:
            yield row._replace(problem=row.problem or f"has the {table.identity} of an earlier row")
        else:
            messages[identity] = row, table.turn(row.fields) | {REPLIES: []}
    roots = []
    for row, message in messages.values():
        parent = row.fields.get(str(table.parent))
        if not has_content(parent):
            roots.append(Row(row.place, {REPLIES: message}))
        elif str(parent) in messages:
            messages[str(parent)][1][REPLIES].append(message)
        else:
            roots.append(row._replace(problem=f"replies to {parent!r:.40}, which is not in the file"))
    yield from roots


def as_conversations(rows: Iterable[Row], table: MessageTable) -> Iterator[Row]:
    """One row for each conversation, or for each tree of replies."""
    if table.parent:
        yield from _trees(rows, table)
        return
    seen = set()
    for identity, group in groupby(rows, lambda row: str(row.fields.get(table.identity))):
        own = list(group)
        if broken := [row for row in own if row.problem]:
            yield from broken
        elif identity in seen:
            yield own[0]._replace(problem=f"goes on with an earlier conversation; sort the rows by {table.identity}")
        else:
            yield Row(own[0].place, {"messages": [table.turn(row.fields) for row in own]})
        seen.add(identity)


def _replies_key(message: Any) -> str | None:
    if not speaker_role(message):
        return None
    lists = (key for key, value in message.items() if isinstance(value, list) and key not in CONTENT_KEYS)
    return next((key for key in lists if key == REPLIES or (message[key] and speaker_role(message[key][0]))), None)


def _paths(root: Any, column: str, tally: Tally) -> Iterator[list[Turn]]:
    """The turns from the root to each last answer. An answer on several paths is trained on the first."""
    pending: list[tuple[Any, list[Turn], list[Turn]]] = [(root, [], [])]
    while pending:
        message, to_train, context = pending.pop()
        key = _replies_key(message)
        if not isinstance(message, dict):
            raise BadRow(f"{column} should be a message with its replies, but holds {message!r:.40}")
        turns = parse_turn({name: value for name, value in message.items() if name != key}, column, tally)
        replies = message[key] if key else []
        if is_true(message.get("deleted")) or is_false(message.get("review_result")):
            tally.note("A message that was deleted or failed its review is left out, with the replies to it")
            replies, turns = [], []
        path, untrained = [*to_train, *turns], [*context, *as_context(turns)]
        pending += [(reply, untrained if number else path, untrained) for number, reply in enumerate(replies)][::-1]
        if not replies:
            if turns and turns[-1].role == "user":
                tally.note("A message that nobody answered is left out")
            while path and path[-1].role != "assistant":
                path.pop()
            if any(turn.is_trained for turn in path):
                yield path


def tree_shape(evidence: Evidence) -> Shape | None:
    """Rows that hold a first message with its replies, or are one."""
    column = next((each for each in evidence.columns if _replies_key(evidence.typical(each))), None)
    row_is_root = _replies_key(evidence.rows[0]) == REPLIES
    if column is None and not row_is_root:
        return None
    extras = RowExtras(evidence, [column] if column else evidence.columns)

    def convert(fields: Fields, tally: Tally) -> list[Sample]:
        paths = list(_paths(field(fields, column) if column else fields, column or "the row", tally))
        if not paths:
            raise Drop("no answer")
        return [extras.conversation(path, fields, tally) for path in paths]

    return Shape("chat", "a conversation for each path through a tree of replies", extras.columns, convert)
