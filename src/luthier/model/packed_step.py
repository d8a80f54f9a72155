"""A step's groups as one rank's batches on its device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from luthier.kernels.batch import Batch
from luthier.kernels.chunked_head import cross_entropy
from luthier.model.root import Model
from luthier.sequences.packer import Packer, split_among
from luthier.sequences.packs import Pack
from luthier.sequences.rows import Example, Group, singly, without_blocks

FILLER = singly([Example(np.zeros(2, np.int32), np.array([0, 1], np.float32))])


class PackedStep(NamedTuple):
    groups: Sequence[Group]
    """Of all ranks."""
    share: list[int]
    """Which of them are this rank's."""
    batches: list[Batch]
    filler_packs: int
    """Ranks of a sharded model gather weights together, so one with fewer packs runs this many more."""
    packer: Packer

    @property
    def own(self) -> list[Group]:
        return [self.groups[index] for index in self.share]

    def groups_in(self, batch: Batch) -> list[Group]:
        """The groups of one batch, in the order of `Batch.sum_by_example`."""
        owners = np.repeat(self.share, [len(group.examples) for group in self.own])
        return [self.groups[index] for index in dict.fromkeys(owners[np.unique(batch.pack.targets.examples)])]


def packer_for(model: Model) -> Packer:
    """The packer for the fast paths that the model has now."""
    return Packer(model.runtime.pack_tokens, model.paths.tree, model.model_spec.rope_changes_above)


def lay_out(model: Model, packer: Packer, groups: Sequence[Group]) -> PackedStep:
    """Share the groups out, and pack this rank's. Every rank derives the same shares."""
    size, groups = model.world.size, without_blocks(groups)
    shares = split_among(groups, size, model.target_cost) if size > 1 and groups else [list(range(len(groups)))] * size

    def packs(share: list[int]) -> list[Pack]:
        return packer.packs([groups[index] for index in share])

    batches = list(map(model.batch, packs(shares[model.world.rank])))
    most_packs = max(len(packs(share)) for share in shares) if model.sharded else len(batches)
    return PackedStep(groups, shares[model.world.rank], batches, most_packs - len(batches), packer)


def run_filler_packs(model: Model, packed: PackedStep, *, backward: bool) -> None:
    for _ in range(packed.filler_packs):
        (filler,) = packed.packer.packs(FILLER)
        loss, _ = model(model.batch(filler), cross_entropy, 0.0 if backward else None)
        if loss is not None:
            loss.backward()
