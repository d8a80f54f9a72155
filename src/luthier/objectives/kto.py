"""KTO (arXiv 2402.01306): each answer is good or bad by itself, against a baseline from answers to other prompts."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from luthier.data.corpus.preparing import Corpus
from luthier.generation.rollouts import TrainerState
from luthier.kernels.batch import to_device
from luthier.model.root import Model
from luthier.model.scoring import score_tokens
from luthier.objectives.base.objective import Step
from luthier.objectives.base.preference import AnswerScores, Preference, judged
from luthier.recipe.resolved import ObjectiveSpec, ResolvedRecipe
from luthier.sequences.packer import Packer
from luthier.sequences.rows import Example, Group, are_good, examples_of, singly
from luthier.weights.model_spec import ModelSpec

DONORS = 256


def _prompt(example: Example) -> bytes:
    return example.tokens[: example.trained[0]].tobytes()


@dataclass(frozen=True)
class Kto(Preference):
    donors: Sequence[Example] = ()
    """Trained rows whose answers are put after other rows' prompts."""
    longest: int = 0

    spec = ObjectiveSpec("thumbs", ("beta", "good_weight", "bad_weight"), lr_share=0.6, beta=0.1, reference_share=0.55)

    @classmethod
    def plan(cls, recipe: ResolvedRecipe, student: ModelSpec, corpus: Corpus) -> Self:
        trained = np.flatnonzero(~corpus.held_in_file_order)
        places = trained[:: -(-len(trained) // DONORS)].tolist()
        donors = [corpus.in_file_order[at].examples[at % len(corpus.in_file_order[at].examples)] for at in places]
        return replace(super().plan(recipe, student, corpus), donors=donors, longest=corpus.longest)

    def _mismatched(self, group: Group) -> Example:
        """The row's prompt with another's answer. It follows from the row alone, so the reference scores it once."""
        own = group.examples[0]
        first = zlib.crc32(own.tokens.tobytes()) % len(self.donors)
        in_turn = (*self.donors[first:], *self.donors[:first])
        donor = next((each for each in in_turn if _prompt(each) != _prompt(own)), in_turn[0])
        ends, begins = own.trained[0], donor.trained[0]
        tokens = np.concatenate([own.tokens[:ends], donor.tokens[begins:]])
        weights = np.concatenate([own.weights[:ends], donor.weights[begins:]])
        return Example(tokens[: self.longest], weights[: self.longest])

    def referred_to(self, groups: Iterable[Group]) -> Iterator[Example]:
        return (example for group in groups for example in (*group.examples, self._mismatched(group)))

    def prepare(self, model: Model, packer: Packer, groups: Sequence[Group], state: TrainerState) -> Step:
        """Give every answer the whole step's baseline, before the step is cut."""
        assert self.reference is not None
        mismatched = list(map(self._mismatched, groups))
        shifts = score_tokens(model, packer, singly(mismatched)).log_probs - self.reference.log_probs(mismatched)
        baseline = max(0.0, float(shifts.mean()))
        return Step([replace(x, values=(baseline,) * len(x.examples)) for x in groups], self.counted(groups))

    def counted(self, groups: Sequence[Group]) -> int:
        return len(examples_of(groups))

    def summed_terms(self, answers: AnswerScores, groups: Sequence[Group]) -> dict[str, Tensor]:
        settings, is_good = self.settings, to_device(are_good(groups), answers.log_probs.device)
        rewards = settings.beta * (answers.shifts - groups[0].values[0])
        gains = torch.where(is_good, rewards, -rewards)
        weights = torch.where(is_good, settings.good_weight, settings.bad_weight)
        return judged(weights * torch.sigmoid(-gains), 2 * gains)  # Over a pair, the mean is then DPO's margin.


OBJECTIVE = Kto
