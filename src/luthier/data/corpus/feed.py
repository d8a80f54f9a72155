"""What the training loop needs from data, whether it is stored or streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from luthier.data.rows import Tally
from luthier.runs.plans import FeedbackSummary
from luthier.sequences.group import Group


class Cursor(NamedTuple):
    """Where the next step begins."""

    epoch: int = 0
    block: int = 0
    position: int = 0


class Feed(Protocol):
    def steps(self, batch_size: int, cursor: Cursor) -> Iterator[tuple[list[Group], Cursor]]:
        """Endless steps, each with the cursor after it. The last step of an epoch may be smaller."""

    def late_messages(self) -> list[str]:
        """What happened to rows that were first read during training."""


@dataclass
class Corpus:
    feed: Feed
    per_epoch: int | None
    """Training groups in an epoch; unknown for a stream that was not counted."""
    held_out: Sequence[Group]
    in_file_order: Sequence[Group]
    """Groups before any hold-out. Of a stream, only the first that are trained."""
    held_in_file_order: NDArray[np.bool_]
    """Which of those are held out."""
    lengths: NDArray[np.int32]
    """Of every example that was counted, before any hold-out."""
    longest: int
    trained_tokens: int
    duplicates: int
    overlap: int
    """Held-out examples whose prompt is also trained on."""
    used_tokens: NDArray[np.int32]
    tally: Tally
    fingerprint: str
    is_stream: bool
    feedback: FeedbackSummary | None = None
