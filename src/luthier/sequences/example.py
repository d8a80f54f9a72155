"""The unit that the optimizer sees."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Example:
    """Tokens, and the weight of predicting each. Nothing predicts the first, so `weights[0]` is 0."""

    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def trained(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.weights)

    @property
    def inputs(self) -> NDArray[np.int32]:
        """The tokens that have to be computed: nothing from the last target on is ever attended to."""
        return self.tokens[: self.trained[-1]]

    def spans(self) -> list[tuple[int, int, bool]]:
        """Runs of tokens, each with whether it is trained."""
        trained = self.weights > 0
        edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(self)]
        return [(start, end, bool(trained[start])) for start, end in pairwise(edges)]

    @property
    def last_answer(self) -> tuple[int, int]:
        return next((start, end) for start, end, trained in reversed(self.spans()) if trained)
