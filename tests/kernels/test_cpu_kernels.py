"""Every build of the compiled kernels that this processor can run, against formulas in float64."""

from importlib import import_module

import numpy as np
import pytest

from luthier.kernels.cpu.library import runnable_builds, start_of_team

TOLERANCES = {np.float32: 3e-6, np.uint16: 8e-3}


@pytest.fixture(params=runnable_builds())
def kernels(request):
    module = import_module(f"luthier.kernels.cpu._{request.param}")
    module.use_threads(start_of_team(), 2)
    return module


@pytest.fixture(params=[np.float32, np.uint16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture
def multiplied(kernels, dtype):
    """Without instructions for bf16, a build still multiplies by weights that are stored in it."""
    return dtype if kernels.HAS_BF16 else np.float32


@pytest.fixture
def draw():
    generator = np.random.default_rng(0)
    return lambda *shape, dtype=np.float32: narrow(generator.normal(size=shape), dtype)


def narrow(values, dtype):
    values = np.asarray(values, np.float32)
    return values if dtype == np.float32 else (values.view(np.uint32) >> 16).astype(np.uint16)


def wide(array):
    return (array if array.dtype == np.float32 else (array.astype(np.uint32) << 16).view(np.float32)).astype(float)


def blank(*shape, dtype=np.float32):
    return narrow(np.full(shape, np.nan), dtype)


def error(found, expected):
    return np.linalg.norm(wide(found) - expected) / np.linalg.norm(expected)


def assert_close(found, expected, factor=1):
    assert error(found, expected) < factor * TOLERANCES[found.dtype.type]


def numeric_slope(function, values, direction):
    return (function(values + 1e-6 * direction) - function(values - 1e-6 * direction)) / 2e-6


SHAPES = [(1, 1, 1), (1, 7, 3), (5, 1, 70), (13, 33, 16), (16, 201, 96), (29, 64, 130), (7, 3300, 65), (1100, 16, 72)]


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_a_product_with_a_right_side_stored_either_way(kernels, multiplied, dtype, draw, rows, depth, columns):
    left = draw(rows, depth, dtype=multiplied)
    for right in (draw(depth, columns, dtype=dtype), draw(columns, depth, dtype=dtype).T):
        out = blank(rows, columns, dtype=multiplied)
        kernels.multiply(out, left, right)
        assert_close(out, wide(left) @ wide(right))


def in_integers(kernels, weight, outer, is_backward=False):
    ranges = np.zeros(kernels.count_ranges(*(weight if is_backward else weight.T).shape), np.float32)
    return [(weight, ranges, None, None, None, 0, 0, 0, outer, None)]


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES[1:])
@pytest.mark.parametrize("dropout", [0, 0.25])
def test_layers_with_adapters_and_their_gradients(kernels, multiplied, draw, rows, depth, columns, dropout):
    inputs, identity = draw(rows, depth, dtype=multiplied), np.eye(depth, dtype=np.float32)
    layers, masks = [], []
    for seed, rank in enumerate((16, 3)):
        factors = draw(rank, depth), draw(columns, rank)
        layers.append((draw(columns, depth, dtype=np.uint16), None, draw(columns), *factors, 0.5, dropout, seed))
        masks.append(1 if not dropout else mask_of(kernels, rows, identity, dropout, seed))
    outs = [(blank(rows, columns, dtype=multiplied), blank(rows, len(each[3]), dtype=multiplied)) for each in layers]
    kernels.project([(*each, *own) for each, own in zip(layers, outs, strict=True)], inputs, None, False)
    described, expected = [], 0
    for layer, mask, (out, narrow_part) in zip(layers, masks, outs, strict=True):
        weight, bias, down, up = map(wide, (layer[0], *layer[2:5]))
        assert_close(out, wide(inputs) @ weight.T + bias + 0.5 * (wide(inputs) * mask) @ down.T @ up.T)
        described.append(
            (*layer, draw(rows, columns, dtype=multiplied), narrow_part, blank(*down.shape), blank(*up.shape))
        )
        expected += wide(described[-1][8]) @ weight + 0.5 * wide(described[-1][8]) @ up @ down * mask
    found = blank(rows, depth, dtype=multiplied)
    kernels.project_backward(described, inputs, found, False)
    assert_close(found, expected)
    for (_, _, _, down, up, *_, grad, _, grad_down, grad_up), mask in zip(described, masks, strict=True):
        assert error(grad_down, 0.5 * (wide(grad) @ up).T @ (wide(inputs) * mask)) < TOLERANCES[multiplied]
        assert error(grad_up, 0.5 * wide(grad).T @ (wide(inputs) * mask) @ down.T) < TOLERANCES[multiplied]


def mask_of(kernels, rows, identity, rate, seed):
    """It is what an adapter that copies its inputs makes of ones."""
    ones, mask = np.ones((rows, len(identity)), np.float32), blank(rows, len(identity))
    layer = None, None, None, identity, identity[:1], 1, rate, seed, blank(rows, 1), mask
    kernels.project([layer], ones, None, False)
    return mask


def test_dropout_keeps_the_mean_and_follows_its_seed(kernels):
    first, again, other = (mask_of(kernels, 300, np.eye(301, dtype=np.float32), 0.2, seed) for seed in (1, 1, 2))
    assert set(first.ravel()) == {0, 1.25}
    assert np.array_equal(first, again)
    assert first.mean() == pytest.approx(1, abs=0.01)
    for one, two in ((first, other), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(one.ravel(), two.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES[3:])
def test_products_in_integers_survive_outliers(kernels, multiplied, dtype, draw, rows, depth, columns):
    inputs, grad = (narrow(draw(rows, size) * [40, *[1] * (size - 1)], multiplied) for size in (depth, columns))
    weight, added = draw(columns, depth, dtype=dtype), draw(rows, columns, dtype=multiplied)
    out, found = blank(rows, columns, dtype=multiplied), blank(rows, depth, dtype=multiplied)
    layers = in_integers(kernels, weight, out)
    kernels.project(layers, inputs, added, True)
    first = out.copy()
    kernels.project(layers, inputs, added, True)  # With the ranges that the first call noted.
    assert np.array_equal(out, first)
    kernels.project_backward(in_integers(kernels, weight, grad, True), inputs, found, True)
    most = 0.02 if kernels.INTEGER_BYTES == 1 else 0.002
    assert error(out, wide(inputs) @ wide(weight).T + wide(added)) < most
    assert error(found, wide(grad) @ wide(weight)) < most


@pytest.mark.parametrize(("words", "sharpness"), [(3, 1), (1001, 0), (20_003, 0.5), (20_000, 4), (5000, 30)])
def test_a_sparse_product_loses_little_of_a_loss_s_gradient(kernels, dtype, draw, words, sharpness):
    logits = sharpness * wide(draw(9, words))
    grad = np.exp(logits - logits.max(1, keepdims=True))
    grad /= grad.sum(1, keepdims=True)
    grad[range(9), [0, 1, words - 1, *logits[3:].argmax(1)]] -= 1
    grad[5] = 0
    # Real embeddings share a large part, which cancels only if the small numbers' sum is kept.
    grad, weight = narrow(grad, dtype), narrow(draw(words, 70) + 3 * draw(1, 70), dtype)
    kernels.multiply_sparse(out := blank(9, 70, dtype=dtype), grad, weight)
    expected = wide(grad) @ wide(weight)
    assert (np.linalg.norm(wide(out) - expected, axis=1) <= 0.04 * np.linalg.norm(expected, axis=1)).all()
    grad[2, words // 2] = narrow(np.nan, dtype)
    kernels.multiply_sparse(out, grad, weight)
    assert np.isnan(wide(out)).all(1).tolist() == [row == 2 for row in range(9)]


def test_the_largest_integers_do_not_overflow(kernels):
    inputs, out = np.zeros((1, 6400), np.float32), blank(1, 1)
    inputs[:, ::64] = 1  # Rotated, every number is the largest.
    kernels.project(in_integers(kernels, inputs, out), inputs, None, True)
    assert out[0, 0] == pytest.approx(100, rel=1e-5)


def test_a_product_does_not_depend_on_the_number_of_threads(kernels, draw):
    left, right, results = draw(100, 300), draw(300, 200), []
    for threads in (1, 2, 5):
        kernels.use_threads(start_of_team(), threads)
        results.append(blank(100, 200))
        kernels.multiply(results[-1], left, right)
    assert all(np.array_equal(results[0], each) for each in results)


def test_a_transposed_copy_is_exact(kernels, dtype, draw):
    source, target = draw(37, 21, dtype=dtype), blank(21, 37, dtype=dtype)
    kernels.copy(target, source.T)
    assert np.array_equal(target, source.T)


@pytest.mark.parametrize("width", [5, 64, 75])
def test_the_norm_and_its_gradient(kernels, dtype, draw, width):
    inputs, grad, added = (draw(9, width, dtype=dtype) for _ in range(3))
    gain, out, found = draw(width), blank(9, width, dtype=dtype), blank(9, width, dtype=dtype)

    def norm(values):
        return values / np.sqrt((values**2).mean(1, keepdims=True) + 0.01) * gain

    kernels.norm(out, inputs, gain, 0.01)
    assert_close(out, norm(wide(inputs)))
    kernels.norm_backward(found, inputs, gain, 0.01, grad, added)
    slopes = [(numeric_slope(norm, wide(inputs), unit) * wide(grad)).sum(1) for unit in np.eye(width)]
    assert_close(found, np.transpose(slopes) + wide(added))


@pytest.mark.parametrize("half", [3, 32])
def test_rope_turns_each_pair_and_back(kernels, dtype, draw, half):
    heads, angles = draw(7, 6 * half, dtype=dtype), draw(7, half)
    before = wide(heads)
    pairs = before.reshape(7, 3, 2, half)
    turned = (pairs[:, :, 0] + 1j * pairs[:, :, 1]) * np.exp(1j * angles.astype(float))[:, None]
    kernels.rope(heads, np.cos(angles), np.sin(angles))
    assert_close(heads, np.stack([turned.real, turned.imag], 2).reshape(7, -1))
    kernels.rope(heads, np.cos(angles), np.sin(angles), True)
    assert_close(heads, before)


def test_swiglu_and_its_gradients(kernels, dtype, draw):
    gate, up, grad = narrow(draw(6, 41) * 3, dtype), draw(6, 41, dtype=dtype), draw(6, 41, dtype=dtype)
    gate[0, :2] = narrow([-200, 200], dtype)
    gates, ups, out = wide(gate), wide(up), blank(6, 41, dtype=dtype)

    def silu(values):
        return values / (1 + np.exp(-values))

    kernels.swiglu(out, gate, up)
    assert_close(out, silu(gates) * ups)
    kernels.swiglu_backward(grad, gate, up)
    assert_close(gate, numeric_slope(silu, gates, 1) * ups * wide(grad))
    assert_close(up, silu(gates) * wide(grad))


@pytest.mark.parametrize("size", [7, 1003])
def test_cross_entropy_with_several_targets_to_a_row(kernels, dtype, draw, size):
    logits = narrow(draw(3, size) * 8, dtype)
    scores, rows, tokens = wide(logits), [0, 1, 1, 2], np.array([1, 0, size - 1, 4], np.int32)
    log_probs = scores - np.log(np.exp(scores).sum(1, keepdims=True))
    starts, weights = np.array([0, 1, 3, 4], np.int32), np.array([1, 2, 0.5, 3], np.float32)
    losses, likeliest = blank(4), np.zeros(3, np.int32)
    kernels.cross_entropy(losses, likeliest, logits, starts, tokens, None)
    assert_close(losses, -log_probs[rows, tokens])
    assert likeliest.tolist() == scores.argmax(1).tolist()
    found = blank(3, size)
    kernels.log_softmax(found, likeliest, logits)
    assert_close(found, log_probs)
    kernels.cross_entropy(losses, likeliest, logits, starts, tokens, weights)
    expected = np.exp(log_probs) * np.bincount(rows, weights)[:, None]
    expected[rows, tokens] -= weights
    assert_close(logits, expected)


def test_a_logit_that_is_not_a_number_reaches_the_loss(kernels, draw):
    logits, losses = draw(1, 100), np.zeros(1, np.float32)
    logits[0, 50] = np.nan
    kernels.cross_entropy(
        losses, np.zeros(1, np.int32), logits, np.array([0, 1], np.int32), np.zeros(1, np.int32), None
    )
    assert np.isnan(losses[0])


def plain_attention(queries, keys, values, visible, key_heads, width):
    by_head = queries.reshape(len(queries), key_heads, -1, width)
    scores = np.einsum("qhgw,khw->hgqk", by_head, keys.reshape(-1, key_heads, width), optimize=True) * width**-0.5
    weights = np.exp(np.where(visible, scores, -np.inf))
    weights /= weights.sum(-1, keepdims=True)
    outputs = np.einsum("hgqk,khw->qhgw", weights, values.reshape(-1, key_heads, width), optimize=True)
    return outputs.reshape(queries.shape)


def a_tree():
    """A prefix with three branches, one of them forked, and then a root of its own."""
    parts = [(0, 30, 240), (30, 70, 100), (30, 5, 190), (35, 80, 185), (35, 5, 190), (30, 50, 240), (0, 23, 263)]
    positions = np.concatenate([np.arange(first, first + count) for first, count, _ in parts])
    return positions.astype(np.int32), np.concatenate([[end] * count for _, count, end in parts]).astype(np.int32)


@pytest.mark.parametrize(("key_heads", "group", "width", "window"), [(3, 3, 64, 0), (2, 1, 6, 20), (1, 7, 80, 70)])
def test_tree_attention_and_its_gradients(kernels, multiplied, draw, key_heads, group, width, window):
    (positions, ends), places = a_tree(), np.arange(263)
    visible = (
        (places <= places[:, None]) & (places[:, None] < ends) & (positions[:, None] - positions < (window or 999))
    )
    inputs = [draw(263, heads * width, dtype=multiplied) for heads in (key_heads * group, key_heads, key_heads)]
    grad, out = draw(*inputs[0].shape, dtype=multiplied), blank(*inputs[0].shape, dtype=multiplied)
    arguments = (
        out,
        blank(263 * key_heads * group),
        *inputs,
        positions,
        ends,
        None,
        None,
        (key_heads, width, width**-0.5, window),
    )
    kernels.attend(*arguments)
    assert_close(out, plain_attention(*map(wide, inputs), visible, key_heads, width))
    grads = [blank(*each.shape, dtype=multiplied) for each in inputs]
    kernels.attend_backward(*arguments, grad, *grads)
    for at, found in enumerate(map(wide, grads)):

        def loss(values, at=at):
            changed = [values if number == at else wide(each) for number, each in enumerate(inputs)]
            return (plain_attention(*changed, visible, key_heads, width) * wide(grad)).sum()

        # Along itself, a wrong size shows. Along random directions, a part that is missing does.
        for direction in (found, draw(*found.shape), draw(*found.shape)):
            direction = direction.astype(float) / np.linalg.norm(direction)
            scale = np.linalg.norm(found) / (
                1 if np.vdot(direction, found) > 0.9 * np.linalg.norm(found) else found.size**0.5
            )
            gap = numeric_slope(loss, wide(inputs[at]), direction) - np.vdot(direction, found)
            assert abs(gap) < 5 * TOLERANCES[multiplied] * scale


@pytest.mark.parametrize("window", [0, 50])
def test_cached_attention_over_a_prefix_and_a_rows_own_tokens(kernels, multiplied, draw, window):
    own, prefix = ([draw(rows, 16, dtype=multiplied) for _ in range(2)] for rows in (2 * 2 * 120, 2 * 90))
    runs = np.array([0, 1, 0, 2, 1, 40, 2, 1], np.int32)
    spans = np.array([[1, 0, 90, 0, 70], [0, 0, 120, 70, 5], [0, 240, 120, 0, 110]], np.int32)
    positions, queries = np.array([74, *range(70, 110)], np.int32), draw(41, 2 * 3 * 16, dtype=multiplied)
    out = blank(41, 96, dtype=multiplied)
    kernels.attend_cached(out, queries, positions, (2, 16, 0.25, window), runs, spans.ravel(), [*own, *prefix])

    def by_token(store, row, length, count):
        return wide(store).reshape(-1, 2, length, 16)[row, :, :count].transpose(1, 0, 2)

    first = [np.concatenate([by_token(prefix[at], 0, 90, 70), by_token(own[at], 0, 120, 5)]) for at in range(2)]
    for tokens, seen in ((slice(0, 1), first), (slice(1, 41), [by_token(each, 1, 120, 110) for each in own])):
        gaps = positions[tokens, None] - np.arange(len(seen[0]))
        visible = (gaps >= 0) & (gaps < (window or 999))
        assert_close(out[tokens], plain_attention(wide(queries[tokens]), *seen, visible, 2, 16))


def test_shapes_and_indices_that_would_reach_other_memory_are_refused(kernels, draw):
    one = np.zeros(1, np.int32)
    with pytest.raises(ValueError, match="shapes that agree"):
        kernels.multiply(blank(2, 3), draw(2, 4), draw(5, 3))
    with pytest.raises(ValueError, match="another type"):
        kernels.multiply(blank(2, 3), draw(2, 4), np.zeros((4, 3)))
    with pytest.raises(ValueError, match="within bounds"):
        kernels.cross_entropy(blank(1), one, draw(1, 5), np.array([0, 1], np.int32), one + 5, None)
    tables = np.array([0, 1, 0, 1], np.int32), np.array([0, 0, 9, 0, 9], np.int32)
    with pytest.raises(ValueError, match="within bounds"):
        kernels.attend_cached(blank(1, 4), draw(1, 4), one, (1, 4, 1.0, 0), *tables, [draw(8, 4), draw(8, 4)])
