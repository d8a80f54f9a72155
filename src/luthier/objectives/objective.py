"""What the loop knows about an objective."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from luthier.data.example import Example
from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer


class Objective(Protocol):
    terms: tuple[str, ...]
    """The values per target that a step reports, as weighted means. The first is "loss"."""

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        """How to score each pack of the step `examples`, in turn."""
