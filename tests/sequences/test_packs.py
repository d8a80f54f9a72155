from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from steps import example

from luthier.kernels import batch
from luthier.sequences.packer import split_among
from luthier.sequences.packs import padded_packs, tree_packs, tree_size
from luthier.sequences.rows import singly

# Three token values make shared prefixes and duplicates common.
ROWS = st.lists(
    st.tuples(st.lists(st.integers(0, 2), min_size=2, max_size=12), st.integers(1, 11)), min_size=1, max_size=9
)
STEPS = ROWS.map(lambda rows: [example(tokens, min(prompt, len(tokens) - 1)) for tokens, prompt in rows])


def context(pack, slot):
    if pack.subtree_ends is None:
        row, column = divmod(slot, pack.tokens.shape[1])
        return pack.tokens[row, : column + 1].tolist()
    ancestors = [each for each in range(slot + 1) if slot < pack.subtree_ends[each]]
    assert pack.positions[0, ancestors].tolist() == list(range(len(ancestors)))
    return pack.tokens[0, ancestors].tolist()


@given(STEPS, st.integers(1, 60), st.sampled_from([tree_packs, padded_packs]))
def test_every_target_is_scored_once_with_its_own_context(examples, limit, cut):
    packs = cut(examples, limit)
    scored = Counter(
        (owner, *context(pack, slot), token)
        for pack in packs
        for slot, token, owner in zip(pack.targets.slots, pack.targets.tokens, pack.targets.examples, strict=True)
    )
    assert scored == Counter((n, *item.tokens[: at + 1]) for n, item in enumerate(examples) for at in item.trained)
    assert max(pack.tokens.size for pack in packs) <= max(limit, *(len(item.inputs) for item in examples))


@given(STEPS)
def test_one_pack_holds_each_distinct_prefix_once(examples):
    prefixes = {tuple(item.inputs[:end]) for item in examples for end in range(1, len(item.inputs) + 1)}
    assert tree_packs(examples, 1000)[0].tokens.size == tree_size(examples) == len(prefixes)


@given(STEPS, st.integers(1, 9), st.none() | st.integers(1, 6))
def test_blocks_show_each_token_its_ancestors_within_the_window(monkeypatch, examples, size, window):
    monkeypatch.setattr(batch, "CPU_BLOCK", size)
    (pack,) = tree_packs(examples, 1000)
    slots, depth, cpu = np.arange(pack.tokens.size), pack.positions[0], torch.device("cpu")
    seen = np.zeros((len(slots), len(slots)), bool)
    for block in batch.Tree(pack.subtree_ends, depth, cpu).blocks(window, torch.float32, cpu):
        keys = slots[block.keys if isinstance(block.keys, slice) else block.keys.numpy()]
        seen[block.start : block.end, keys] = True
        seen[block.start : block.end, keys[-block.bias.shape[-1] :]] = block.bias[:, 0].numpy() == 0
    ancestors = (slots <= slots[:, None]) & (slots[:, None] < pack.subtree_ends)
    assert (seen == ancestors & (depth[:, None] - depth < (window or 99))).all()


@given(STEPS, st.integers(1, 4))
def test_ranks_share_out_every_example_once(examples, ranks):
    shares = split_among(singly(examples), ranks)
    assert len(shares) == ranks
    assert sorted(index for share in shares for index in share) == list(range(len(examples)))


def test_ranks_get_nearly_equal_work():
    random = np.random.default_rng(0)
    examples = [example([7] * 20 + random.integers(0, 300, size).tolist()) for size in random.integers(80, 400, 16)]
    sizes = [tree_size([examples[index] for index in share]) for share in split_among(singly(examples), 2)]
    assert max(sizes) < 1.01 * min(sizes)


def test_ranks_keep_long_shared_prefixes_together():
    examples = [example([row % 2] * 200 + [row] * (2 + row)) for row in range(8)]
    assert sorted(map(sorted, split_among(singly(examples), 2))) == [[0, 2, 4, 6], [1, 3, 5, 7]]
