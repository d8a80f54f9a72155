"""What the loop knows about an objective."""

from collections.abc import Sequence
from typing import Protocol

from luthier.data.example import Example
from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer


class Objective(Protocol):
    terms: tuple[str, ...]
    """The values per target that a step reports, as weighted means. The first is "loss"."""

    def scorer(self, batch: Batch, examples: Sequence[Example]) -> Scorer:
        """How to score one pack of the step `examples`."""
