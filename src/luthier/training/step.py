"""The gradient of one step. How it is cut into packs and spread over ranks changes only speed and memory."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from luthier.errors import RunError
from luthier.hardware.memory import empty_cache, is_out_of_memory, trim_cache
from luthier.model.root import Model
from luthier.model.work import Work, lay_out, run_filler_packs
from luthier.objectives.objective import Objective, PackLoss
from luthier.runs.events import StepCounts
from luthier.sequences.group import Group, examples_of
from luthier.sequences.packer import Packer


def _backward(loss: PackLoss) -> Tensor:
    """Run the backward pass, and let the graph go: its nodes would cut up the heap for the next pack."""
    loss.scaled.backward()
    return loss.sums


@dataclass
class Accumulator:
    model: Model
    objective: Objective
    packer: Packer
    """Replaced by a smaller one after running out of memory."""
    notify: Callable[[str], None] = print
    meanwhile: Callable[[], None] = lambda: None
    """Called while the device is still at work on a step."""

    def lay_out(self, groups: Sequence[Group]) -> Work:
        return lay_out(self.model, self.packer, groups)

    def prepared(self, work: Work) -> Work:
        """The work that the objective wants in place of this. Unless it differs, the packs are kept."""
        groups = self.objective.prepare(self.model, self.packer, work.groups)
        return work if groups is work.groups else self.lay_out(groups)

    def run_packs(self, work: Work, scale: float) -> Tensor:
        """Run each pack forward and back, and sum the terms. Nothing is read back, so the host runs ahead of a GPU."""
        sums = torch.zeros(len(self.objective.terms), device=self.model.device)
        self.model.drop_gradients()
        losses = self.objective.pack_losses(self.model, work, scale)
        for _ in work.batches:
            sums += _backward(next(losses))
        run_filler_packs(self.model, work, backward=True)
        return sums

    def _use_less_memory(self, work: Work) -> str:
        model, smallest = self.model, max((self.packer.size(group.examples) for group in work.own), default=0)
        largest = max((batch.pack.tokens.size for batch in work.batches), default=0)
        if model.paths.graphs:
            model.use(model.paths._replace(graphs=False))
            return "Out of memory, so the step is repeated without CUDA graphs."
        if not model.sharded:  # Sharded ranks run in lockstep, so one cannot start again alone.
            if largest > smallest and self.packer.tokens > largest // 2:
                self.packer = replace(self.packer, tokens=largest // 2)
                return f"Out of memory, so the step is repeated in packs of up to {self.packer.tokens:,} tokens."
            if not model.recomputes and model.recompute_activations():
                return "Out of memory, so the step is repeated with activation checkpointing."
        raise RunError(
            f"Out of memory on a pack of {largest:,} tokens. Resume with more memory free or, if sharded, with a lower "
            "runtime.pack_tokens; or train again with a lower --max-length, --method qlora or a smaller --model."
        )

    def accumulate(self, work: Work, loss_scale: float = 1.0) -> tuple[dict[str, float], StepCounts]:
        """Leave the gradient of the mean loss, times `loss_scale`, on every rank. Returns the objective's terms."""
        model, world, denominator = self.model, self.model.world, self.objective.denominator(work.groups)
        scale = loss_scale / denominator * (world.size if model.sharded else 1)  # FSDP averages over ranks.
        while True:
            try:
                work = work if work.packer == self.packer else self.lay_out(work.groups)
                sums = self.run_packs(work, scale)
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Only here, outside the handler, has the traceback let go of the activations.
            gc.collect()
            empty_cache(model.device)
            self.notify(self._use_less_memory(work))
        self.meanwhile()
        trim_cache(model.device)
        if world.size > 1 and not model.sharded:
            world.sum_gradients(list(model.trainable().values()))
        examples, computed = examples_of(work.groups), sum(batch.tokens.numel() for batch in work.batches)
        *means, computed = world.sum(torch.cat([sums / denominator, sums.new_full([1], computed)])).tolist()
        return dict(zip(self.objective.terms, means, strict=True)), {
            "examples": len(examples),
            "tokens": sum(map(len, examples)),
            "trained_tokens": sum(len(example.trained) for example in examples),
            "computed_tokens": int(computed),
        }
