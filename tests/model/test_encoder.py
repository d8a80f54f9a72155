"""An encoder's embeddings and gradients, against plain Transformers on one text at a time."""

import pytest
import torch
from tiny import ENCODERS
from transformers import AutoModel, AutoTokenizer

from luthier.hardware.world import World
from luthier.kernels.cpu.encoder import FAMILIES
from luthier.kernels.cpu.library import kernels, why_missing
from luthier.model.encoder import TextEncoder
from luthier.model.runtime import resolve_runtime
from luthier.recipe.schema import BaseModelSpec, Runtime
from luthier.weights.model_spec import read_model_spec

TEXTS = ["owl", "Apple pear, saw!", "quite other words than those", *(f"{'fig ' * n}axe {n}" for n in range(1, 50, 6))]


def loaded(folder, window=64, **runtime):
    spec, cpu = read_model_spec(BaseModelSpec(name=folder)), torch.device("cpu")
    return TextEncoder(
        spec, resolve_runtime(Runtime(**{"precision": "fp32"} | runtime), spec, cpu, []), World(cpu), window
    )


def plain_embeddings(network, texts):
    sums = [sum(network(input_ids=torch.tensor([ids]))[0][0].sum(0) for ids in windows) for windows in texts]
    return torch.nn.functional.normalize(torch.stack(sums))


def assert_like_plain(model, folder, texts, tolerance):
    plain, directions = AutoModel.from_pretrained(folder), torch.randn(len(texts), 40)
    expected, found = plain_embeddings(plain, texts), model.embeddings(texts)
    assert (found - expected).norm(dim=1).max() < tolerance
    (expected * directions).sum().backward()
    (found * directions).sum().backward()
    tuned = {name: each for name, each in model.network.named_parameters() if each.requires_grad}
    assert len(tuned) >= 8
    for name, parameter in tuned.items():
        wanted = plain.get_parameter(name).grad
        assert (parameter.grad - wanted).norm() < 5 * tolerance * wanted.norm(), name


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("architecture", ENCODERS)
def test_embeddings_and_gradients_equal_the_plain_model_s(encoder, architecture, fast_path):
    model = loaded(encoder(architecture), fast_path=fast_path)
    model.tune(2)
    ids = AutoTokenizer.from_pretrained(encoder(architecture))(TEXTS)["input_ids"]
    assert model.windows_of(TEXTS) == [[tuple(each)] for each in ids]
    assert_like_plain(model, encoder(architecture), model.windows_of(TEXTS), 2e-5)
    assert not model.notices
    assert model.is_native == (fast_path and architecture in FAMILIES and not why_missing())


@pytest.mark.skipif(bool(why_missing()) or not kernels().HAS_BF16, reason="needs products in bf16")
def test_bf16_differs_only_by_rounding(encoder):
    model = loaded(encoder("mpnet"), precision="bf16")
    model.tune(2)
    assert_like_plain(model, encoder("mpnet"), model.windows_of(TEXTS), 0.02)


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_long_text_is_read_whole_in_windows_however_small_a_pack_is(encoder, fast_path):
    model, text = loaded(encoder("mpnet"), 16, pack_tokens=40, fast_path=fast_path), "apple saw owl hen " * 25
    model.tune(2)
    (windows,) = model.windows_of([text])
    whole = AutoTokenizer.from_pretrained(encoder("mpnet"))(text)["input_ids"]
    assert [token for window in windows for token in window[1:-1]] == whole[1:-1]
    assert {(window[0], window[-1]) for window in windows} == {(whole[0], whole[-1])}
    assert set(map(len, windows)) == {14, 15}
    assert_like_plain(model, encoder("mpnet"), [windows, *model.windows_of(["fig"])], 2e-5)


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_gradient_passes_through_a_frozen_top(encoder, fast_path):
    model = loaded(encoder(), fast_path=fast_path)
    model.tune(2, 1)
    model.remember(TEXTS)
    assert [any(x.requires_grad for x in block.parameters()) for block in model.blocks][-3:] == [True, True, False]
    assert_like_plain(model, encoder(), model.windows_of(TEXTS), 2e-5)


@pytest.mark.skipif(bool(why_missing()), reason="needs the CPU kernels")
@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_frozen_top_is_in_int8_only_for_training_and_only_if_it_keeps_the_gradient(encoder, monkeypatch, is_trusted):
    monkeypatch.setattr("luthier.model.encoder.LEAST_COSINE", 0.9 if is_trusted else 2)
    model, floats = loaded(encoder(), precision="int8", beside_int8="fp32"), loaded(encoder())
    for each in (model, floats):
        each.tune(2, 1)
    texts = model.windows_of(TEXTS * 4)
    assert torch.equal(model.embed(TEXTS * 4), floats.embed(TEXTS * 4))
    assert torch.equal(model.embeddings(texts), floats.embeddings(texts)) != is_trusted
    assert bool(model.notices) != is_trusted
    assert_like_plain(model, encoder(), texts, 0.02)


def test_remembered_frozen_layers_change_nothing(encoder):
    model = loaded(encoder())
    model.tune(2)
    model.remember(TEXTS[::-1])
    assert_like_plain(model, encoder(), model.windows_of(TEXTS), 2e-5)


def test_a_special_token_that_a_user_typed_stays_text(encoder):
    (window,) = loaded(encoder()).windows_of(["owl [SEP] hen [PAD]"])[0]
    assert [token for token in window if token in (0, 1, 2)] == [0, 2]


@pytest.mark.skipif(bool(why_missing()), reason="needs the CPU kernels")
def test_kernels_that_differ_from_the_plain_model_are_turned_off(encoder, monkeypatch):
    monkeypatch.setattr(
        "luthier.kernels.cpu.encoder.NativeEncoder._relative_bias", lambda _, x: torch.zeros(2, len(x)).numpy()
    )
    model = loaded(encoder("mpnet"))
    model.tune(2)
    assert "differ from the plain model's" in model.notices[0]
    assert_like_plain(model, encoder("mpnet"), model.windows_of(TEXTS), 2e-5)
