"""Cutting groups into packs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from luthier.sequences.example import Example
from luthier.sequences.group import Group, examples_of
from luthier.sequences.packs import Pack, one_pack, padded_packs, tree_packs, tree_size


@dataclass(frozen=True)
class Packer:
    tokens: int
    """Most tokens in a pack. A larger group is a pack by itself."""
    trees: bool = True
    """Whether packs are prefix trees. Otherwise they are padded rows."""
    isolate_above: int | None = None
    """Longer examples are kept apart, for models whose RoPE depends on the longest position in a pass."""

    def size(self, examples: Sequence[Example]) -> int:
        """The tokens in one pack of all of these."""
        return tree_size(examples) if self.trees else len(examples) * max(len(each.inputs) for each in examples)

    def _fits(self, examples: list[Example]) -> bool:
        has_long_one = self.isolate_above is not None and max(map(len, examples)) > self.isolate_above
        return not has_long_one and self.size(examples) <= self.tokens

    def _whole_groups(self, groups: Sequence[Group], examples: list[Example]) -> list[Pack]:
        starts = [0, *accumulate(len(group.examples) for group in groups)]
        cuts: list[list[int]] = []
        for index in sorted(range(len(groups)), key=lambda at: groups[at].examples[0].tokens.tobytes()):
            members = list(range(starts[index], starts[index + 1]))
            if cuts and self._fits([examples[at] for at in cuts[-1] + members]):
                cuts[-1] += members
            else:
                cuts.append(members)
        return [one_pack(examples, members, self.isolate_above, as_tree=self.trees) for members in cuts]

    def packs(self, groups: Sequence[Group]) -> list[Pack]:
        """Cut groups into packs, splitting none. A target's example is an index into `examples_of(groups)`."""
        examples = examples_of(groups)
        if len(examples) > len(groups):
            return self._whole_groups(groups, examples)
        if not examples or not self.trees:
            return padded_packs(examples, self.tokens, self.isolate_above)
        return tree_packs(examples, self.tokens, self.isolate_above)
