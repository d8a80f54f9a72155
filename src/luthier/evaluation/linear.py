"""What TF-IDF on words and characters makes of the rows: a baseline, near-duplicates, and labels to doubt."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from luthier.evaluation.exam import Precedent

NEARLY_THE_SAME, FOLDS, ROWS_AT_ONCE, LONGEST_TEXT = 0.9, 4, 256, 1000


class Doubt(NamedTuple):
    row: Precedent
    likelier: str
    margin: float


def _classifier(features: Any, labels: Any) -> Any:
    from sklearn.svm import LinearSVC

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of many labels for few rows, which the score will show.
        return LinearSVC(random_state=0, tol=0.1).fit(features, labels)


class Features:
    def __init__(self, precedents: Sequence[Precedent], messages: Sequence[str]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.pipeline import make_union
        from sklearn.preprocessing import normalize

        words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|[^\w\s]|^$")
        characters = TfidfVectorizer(analyzer="char", ngram_range=(2, 5), sublinear_tf=True, max_features=200_000)
        both, self.precedents = make_union(words, characters), precedents
        self.trained = normalize(both.fit_transform([f"{each.message[:LONGEST_TEXT]} ." for each in precedents]))
        self.asked = normalize(both.transform([f"{each[:LONGEST_TEXT]} ." for each in messages]))
        self.labels = np.array([each.answer for each in precedents])

    def linear_answers(self) -> list[str]:
        return list(_classifier(self.trained, self.labels).predict(self.asked)) if len(set(self.labels)) > 1 else []

    def near_duplicates(self) -> list[bool]:
        """Whether each message is nearly that of a trained row."""
        parts = (self.asked[at : at + ROWS_AT_ONCE] for at in range(0, self.asked.shape[0], ROWS_AT_ONCE))
        return [
            bool(each) for part in parts for each in (part @ self.trained.T).max(1).toarray()[:, 0] >= NEARLY_THE_SAME
        ]

    def doubts(self) -> list[Doubt]:
        """The trained rows that a classifier which has not seen them gives another label, the surest first."""
        folds, found = np.random.default_rng(0).permutation(len(self.labels)) % FOLDS, []
        for fold in range(FOLDS):
            unseen = np.flatnonzero(folds == fold)
            if not len(unseen) or len(set(self.labels[folds != fold])) < 2:
                continue
            classifier = _classifier(self.trained[folds != fold], self.labels[folds != fold])
            scores, names = classifier.decision_function(self.trained[unseen]), classifier.classes_.tolist()
            for at, row in zip(unseen, np.stack([-scores, scores], 1) if scores.ndim == 1 else scores, strict=True):
                if self.labels[at] in names and (margin := row.max() - row[names.index(self.labels[at])]) > 0:
                    found.append(Doubt(self.precedents[int(at)], names[row.argmax()], float(margin)))
        return sorted(found, key=lambda each: -each.margin)
