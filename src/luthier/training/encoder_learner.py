"""An encoder in training: a step's gradient, its head's start and calibration, and cross-validation."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from luthier.data.chat.vocabulary import TextRow
from luthier.data.corpus.feeds import Cursor
from luthier.evaluation.answering import EncoderAnswerer, text_rows
from luthier.generation.prompting import Prompting
from luthier.model.encoder import EncoderModel, HeadScores, Window
from luthier.model.heads import SCALE
from luthier.model.packed_step import PackedStep
from luthier.objectives.base.objective import Step
from luthier.objectives.base.rewards import RewardFunction
from luthier.runs import checkpoints
from luthier.runs.events import StepStats
from luthier.sequences.rows import Group
from luthier.storage import atomic_file
from luthier.training.encoder_plan import FIRST_PASS_TOKENS, folds_of, rough_tokens
from luthier.training.learner import Learner, Stage, StepFigures
from luthier.training.optimizers import learning_rates


class EncoderLearner(Learner):
    model: EncoderModel

    def __init__(self, stage: Stage, checkpoint: Path | None = None) -> None:
        super().__init__(stage)
        plan, self._stage = stage.plan, stage
        stage.run.begin_phase("Loading the model")
        torch.manual_seed(plan.recipe.training.seed)
        window, settings = plan.recipe.data.max_length, plan.recipe.encoder
        self.model = EncoderModel(plan.model_spec, plan.runtime, self.world, window, plan.corpus.task)
        self.model.tune(settings.layers or len(self.model.blocks), settings.frozen_top or 0)
        for notice in self.model.notices:
            stage.run.notify(notice)
        self._first_weights = self.weights() if plan.recipe.eval.folds else {}
        self._has_read = False
        self._embeddings: dict[str, Tensor] = {}
        self._begin(checkpoint)
        if checkpoint:
            self.precompute()

    def precompute(self, groups: Iterable[Group] | None = None) -> None:
        """Always all rows and in one order, so that a resumed run rounds as an unbroken one does."""
        corpus = self.plan.corpus
        if not self._has_read and rough_tokens(corpus) <= FIRST_PASS_TOKENS:
            self._stage.run.begin_phase("Reading the rows with the frozen layers")
            self.model.remember([row.text for row in text_rows(corpus.in_file_order)])
        self._has_read = True

    def precompute_for_timing(self) -> None:
        self.precompute()
        weights = self.weights()
        self.warm_start()  # Its embeddings are kept, so the one before the first step takes no time.
        self.set_weights(weights)

    def warm_start(self) -> None:
        corpus, model = self.plan.corpus, self.model
        share = min(1.0, FIRST_PASS_TOKENS / rough_tokens(corpus))
        rows = text_rows(corpus.training_groups(max(1, int(share * len(corpus.in_file_order)))))
        model.head.fit(model.head.targets([row.answer for row in rows]), lambda: self._first_embeddings(rows))

    def _first_embeddings(self, rows: Sequence[TextRow]) -> Tensor:
        """By the starting weights. They serve every trial and every fold."""
        if lacking := list(dict.fromkeys(row.text for row in rows if row.text not in self._embeddings)):
            self._embeddings.update(zip(lacking, self.model.embed(lacking), strict=True))
        return torch.stack([self._embeddings[row.text] for row in rows])

    def evaluate(self, groups: Sequence[Group]) -> HeadScores:
        return self.answerer(self.prompting).score(groups)

    def answerer(self, prompting: Prompting, reward: RewardFunction | None = None) -> EncoderAnswerer:
        return EncoderAnswerer(self.model, prompting)

    def _packs(self, texts: Sequence[list[Window]]) -> Iterator[list[int]]:
        """This rank's rows, in runs that fit a pack."""
        pack, tokens = list[int](), 0
        for at in range(self.world.rank, len(texts), self.world.size):
            tokens += (size := sum(map(len, texts[at])))
            if pack and tokens > self.model.pack_tokens:
                yield pack
                pack, tokens = [], size
            pack.append(at)
        yield from filter(None, [pack])

    def learn(
        self, groups: Sequence[Group], lr: float, randomness: Sequence[int], packed: PackedStep | None = None
    ) -> tuple[Step, StepStats | None]:
        model, head, rows = self.model, self.model.head, text_rows(groups)
        texts, targets = model.windows_of([row.text for row in rows]), head.targets([row.answer for row in rows])
        weights = targets.new_tensor([row.weight for row in rows]) * head.emphasis(targets)
        step, tokens = Step(groups, sum(row.weight for row in rows)), sum(len(x) for each in texts for x in each)

        def accumulate(loss_scale: float) -> StepFigures:
            model.drop_gradients()
            total = torch.zeros((), device=model.device)
            for pack in self._packs(texts):
                scores = head.scores(model.embeddings([texts[at] for at in pack]))
                loss = head.losses(scores, targets[pack]) @ weights[pack] / step.denominator
                (loss * loss_scale).backward()
                total += loss.detach()
            self.world.sum_gradients(list(self.updater.parameters.values()))
            return {"loss": float(self.world.sum(total))}, {
                "examples": len(rows),
                "tokens": tokens,
                "trained_tokens": tokens,
                "computed_tokens": tokens,
            }

        return step, self._update(step, lr, accumulate)

    def _train_without(self, keys: Sequence[int], name: str) -> None:
        whole, plan = self._stage.plan, copy(self._stage.plan)
        plan.corpus = whole.corpus.without(np.isin(whole.corpus.table.index["key"], np.array(keys, np.uint64)))
        plan.adopt({"training.steps": max(1, round(whole.steps * plan.first_epoch_steps / whole.first_epoch_steps))})
        self.plan, rate = plan, learning_rates(plan.recipe)
        self.set_weights(self._first_weights)
        self.reset_optimizer()
        self.warm_start()
        self._stage.run.begin_phase(name)
        steps = islice(plan.corpus.feed.steps(plan.recipe.training.batch_size, Cursor()), plan.steps)
        for number, (groups, _) in enumerate(steps, 1):
            self._stage.check_stop()
            self.learn(groups, rate(number), ())

    def _finished_folds(self, rows: int) -> Tensor:
        """The scores that were kept before a stop. The other rows have NaN."""
        scores = torch.full((rows, len(self.model.head.weight)), torch.nan)
        with suppress(OSError, SafetensorError):  # They are computed again.
            scores = load_file(self._stage.run.folds_path)["scores"] if self.world.leads else scores
        return self.world.broadcast(scores)

    def cross_validate(self) -> HeadScores:
        """Each row's scores from a model that is trained as this one was, without that row's fold."""
        groups, kept = list(self.plan.corpus.held_out), (self.plan, self.updater)
        rows, weights = text_rows(groups), self.weights()
        folds = np.array(folds_of(self.plan.recipe, self.plan.corpus.task, groups))
        scores = self._finished_folds(len(rows))
        try:
            if not self._embeddings:  # A resumed run has none, and must round as an unbroken one does.
                self.set_weights(self._first_weights)
                self.warm_start()
            embeddings = self._embeddings
            for fold in np.unique(folds[scores[:, 0].isnan().numpy()]):
                places, self._embeddings = np.flatnonzero(folds == fold), dict(embeddings)
                self._train_without(
                    [groups[at].key for at in places], f"Cross-validating, fold {fold + 1} of {folds.max() + 1}"
                )
                scores[places] = self.model.scores_of([rows[at].text for at in places])
                if self.world.leads:
                    with atomic_file(self._stage.run.folds_path) as staging:
                        staging.write_bytes(save({"scores": scores}))
        finally:
            self.plan, self.updater = kept
            self.set_weights(weights)
        return self.model.assess(rows, scores)

    def calibrate_head(self, scores: HeadScores, places: Sequence[int]) -> HeadScores:
        """On the rows at those places, which it has not seen. Returns the scores with the answers that it now gives."""
        self.model.head.calibrate(scores.scores[list(places)], scores.targets[list(places)])
        return self.model.assess(text_rows(self.plan.corpus.held_out), scores.scores)

    def _write_weights(self, folder: Path) -> None:
        if self.world.leads:
            self.model.save(folder, self.prompting.columns.layout)

    def _own_state(self) -> dict[str, Any]:
        return {"head_scale": self.model.head.scale}

    def _restore(self, folder: Path) -> None:
        super()._restore(folder)
        self.model.head.scale = checkpoints.read_state(folder).get("head_scale", SCALE)
