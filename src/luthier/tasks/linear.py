"""Linear models on TF-IDF of words and characters: for baselines, near-duplicates and labels to doubt."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

NEARLY_THE_SAME, KEPT_TOGETHER = 0.9, 0.8
FOLDS, ROWS_AT_ONCE = 4, 256
MOST_CHARACTERS, ALWAYS_READ = 2_000_000, 1000
"""Of all training rows, past which the longest are cut to save time; and of each row, however many there are."""
MUCH_COMMONER, WELL_RECOGNISED, MOSTLY_RIGHT = 4, 0.95, 0.7
CLEAR_LEAD = 0.5
"""Of another label's score over the row's own. Below it, most rows lie between two similar labels and are right."""


class Doubt(NamedTuple):
    row: int
    likelier: str
    margin: float


def fit_classifier(features: Any, labels: Any, *, balanced: bool = False) -> Any:
    from sklearn.svm import LinearSVC

    with warnings.catch_warnings(action="ignore"):  # Of many labels for few rows, which the score will show.
        return LinearSVC(random_state=0, tol=0.1, class_weight="balanced" if balanced else None).fit(features, labels)


def longest_to_read(texts: Sequence[str]) -> int:
    """The characters of each text that keep them all within `MOST_CHARACTERS`."""
    left = MOST_CHARACTERS
    for done, length in enumerate(sorted(map(len, texts))):
        if length * (len(texts) - done) > left:
            return max(ALWAYS_READ, left // (len(texts) - done))
        left -= length
    return MOST_CHARACTERS


class TextFeatures:
    def __init__(self, trained: Sequence[str], asked: Sequence[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_union
        from sklearn.preprocessing import normalize

        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]|^$")
        characters = TfidfVectorizer(analyzer="char", ngram_range=(2, 5), sublinear_tf=True, max_features=200_000)
        both = make_union(words, characters)
        self.longest = min(longest_to_read(trained), longest_to_read(asked))
        self.trained = self.asked = normalize(both.fit_transform([f"{each[: self.longest]} ." for each in trained]))
        if asked != trained:
            self.asked = normalize(both.transform([f"{each[: self.longest]} ." for each in asked]))

    def near_duplicates(self, asked: NDArray[np.intp], trained: NDArray[np.intp]) -> list[int]:
        """Those of the asked texts at these places that are nearly one of the trained texts at those."""
        parts, others = np.array_split(asked, len(asked) // ROWS_AT_ONCE + 1), self.trained[trained].T
        nearest = np.concatenate([(self.asked[part] @ others).max(1).toarray()[:, 0] for part in parts])
        return list(asked[nearest >= NEARLY_THE_SAME].tolist())

    def families(self) -> NDArray[np.int32]:
        """A number for each trained text, which it shares with its near duplicates and with theirs."""
        from scipy.sparse import vstack
        from scipy.sparse.csgraph import connected_components

        starts = range(0, self.trained.shape[0], ROWS_AT_ONCE)
        links = vstack([self.trained[at : at + ROWS_AT_ONCE] @ self.trained.T >= KEPT_TOGETHER for at in starts])
        numbers: NDArray[np.int32] = connected_components(links, directed=False)[1]
        return numbers

    def _unseen_scores(self, codes: NDArray[np.intp]) -> NDArray[np.float64]:
        """Each trained row's score for each label, from a classifier that has not seen it. NaN if that knew none."""
        folds = np.random.default_rng(0).permutation(len(codes)) % FOLDS
        scores = np.full((len(codes), codes.max() + 1), np.nan)
        for fold in range(FOLDS):
            unseen = folds == fold
            if unseen.any() and len(set(codes[~unseen])) > 1:
                classifier = fit_classifier(self.trained[~unseen], codes[~unseen])
                found = classifier.decision_function(self.trained[unseen])
                scores[np.ix_(unseen, classifier.classes_)] = np.stack([-found, found], 1) if found.ndim == 1 else found
        return scores

    def doubts(self, labels: Sequence[str]) -> list[Doubt]:
        """The trained rows that look like typical rows of another label, the surest first."""
        names, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        scores = np.nan_to_num(self._unseen_scores(codes), nan=-np.inf)
        own, guesses = scores[np.arange(len(codes)), codes], scores.argmax(1)
        recall = np.bincount(codes, guesses == codes) / counts
        typical = [np.quantile(own[codes == code], 0.25, method="lower") for code in range(len(names))]
        sure = 0.0 if len(names) > 2 else 0.3
        # For a classifier that is often wrong, a typical score is no better than a guess.
        enough = np.minimum(typical, sure) if np.mean(guesses == codes) >= MOSTLY_RIGHT else np.full(len(names), sure)
        found = []
        for row in np.flatnonzero((guesses != codes) & np.isfinite(own)).tolist():
            code, guess = codes[row], guesses[row]
            # A classifier gives the common label to every row that it cannot place, which says nothing about the row.
            is_a_fallback = counts[guess] >= MUCH_COMMONER * counts[code] and recall[code] < WELL_RECOGNISED
            if not is_a_fallback and scores[row, guess] >= max(enough[guess], own[row] + CLEAR_LEAD):
                found.append(Doubt(row, str(names[guess]), float(scores[row, guess] - own[row])))
        return sorted(found, key=lambda each: -each.margin)
