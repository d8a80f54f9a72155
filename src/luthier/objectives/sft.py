"""Supervised fine-tuning: cross-entropy on the trained tokens."""

from collections.abc import Iterator, Sequence

from luthier.data.example import Example
from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import Scorer
from luthier.kernels.cross_entropy import cross_entropy


class Supervised:
    terms: tuple[str, ...] = ("loss",)

    def scorers(self, batches: Sequence[Batch], examples: Sequence[Example]) -> Iterator[Scorer]:
        return (cross_entropy for _ in batches)
