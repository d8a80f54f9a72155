"""Proving each fast path against the plain model before it is used. One that differs is turned off, with a notice."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import peft
import torch
import transformers
from torch import Tensor, nn

from luthier.errors import InputError, RunError, first_line
from luthier.hardware.devices import is_out_of_memory, machine_key
from luthier.kernels.attention import Unsupported
from luthier.kernels.batch import Chunk
from luthier.kernels.chunked_head import Head, Terms, cross_entropy
from luthier.kernels.cpu.library import fingerprint
from luthier.kernels.table import TABLE, Check, FastPaths, Site
from luthier.model.root import Model
from luthier.model.runtime import has_llama_blocks, suits_native
from luthier.model.sharding import forget_unfinished_pass, local_part
from luthier.sequences.packs import Pack, padded_packs, tree_packs
from luthier.sequences.rows import Example
from luthier.storage import code_digest, remembered
from luthier.weights.loading import decoder_blocks
from luthier.weights.towers import is_multimodal


def measure_head(model: Model, example: Example) -> tuple[float, float | None] | None:
    """The scale and the soft cap, or `None` if the transform is something else."""
    layer = model.transformer.get_output_embeddings()
    if layer is None:
        return None
    ramp = torch.tensor([2.0**-10, 2.0**24, -40, -3, 1, 7, 25, 90], device=model.device)
    ramps: list[Tensor] = []

    def replace_logits(_: nn.Module, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        ramps.append(ramp.repeat(logits.shape[-1] // len(ramp) + 1)[: logits.shape[-1]])
        return ramps[0].to(logits.device).expand(logits.shape).clone()

    def keep_logits(logits: Tensor, chunk: Chunk, scale: float | None) -> tuple[Terms, None]:
        return {"logits": logits[:1].float()}, None

    with torch.no_grad(), model.using(FastPaths()), layer.register_forward_hook(replace_logits):
        result = model(model.batch(padded_packs([example], 1000)[0]), keep_logits)[1]["logits"][0]
    if len(ramps) != 1 or result.shape != ramps[0].shape or len(result) < len(ramp):
        return None
    scale, top = float(f"{result[0] / ramp[0]:.7g}"), float(result[1])
    cap = top if top < 0.5 * scale * float(ramp[1]) else None
    scale = 1.0 if abs(scale - 1) < 1e-5 else scale
    fits = torch.allclose(Head(nn.Identity(), scale, cap)(ramps[0][None])[0], result, rtol=1e-4)
    return (scale, cap) if fits else None


SENTENCE = "The violin maker dried the spruce for ten years, then carved the top by hand and listened to it ring."
TOLERANCES = {torch.float32: (1e-3, 5e-3), torch.float16: (0.03, 0.15), torch.bfloat16: (0.1, 0.4)}
"""Largest relative differences in logits and in gradients that rounding can explain."""
CARRIES_STATE = "it has layers that carry state from one row to the next"
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size")


def probe_tokens(model: Model) -> list[int]:
    vocabulary = model.model_spec.vocabulary
    return [token % vocabulary.size for token in [*vocabulary.encode(SENTENCE), *range(3, 23)][:24]]


def _examples(model: Model, stretch: int = 1) -> list[Example]:
    """A shared start, a branch, and a row of its own. `stretch` makes every part that many times as long."""
    vocabulary = model.model_spec.vocabulary
    # Without its start token to attend to, a model can be so unsteady that 16 bits change its gradient by half.
    start = [] if (token := vocabulary.tokenizer.bos_token_id) is None else [token]
    words = np.array([*start, *vocabulary.encode(SENTENCE), *range(3, 23)], np.int32) % vocabulary.size
    parts = np.resize(words, (20, stretch))
    rows = [part.flatten() for part in (parts[:9], np.concatenate([parts[:3], parts[9:15]]), parts[:10:-1])]
    return [Example(row, np.minimum(np.arange(len(row)), 1).astype(np.float32)) for row in rows]


@contextmanager
def _adapters_switched_on(model: Model) -> Iterator[None]:
    """Give adapters random weights for a while. A new one adds zero, which would hide any mistake."""
    with torch.no_grad():
        ups = [local_part(parameter) for name, parameter in model.trainable().items() if ".lora_B." in name]
        saved, generator = [up.clone() for up in ups], torch.Generator().manual_seed(0)
        for up in ups:
            up += 0.003 * torch.randn(up.shape, generator=generator).to(up.device)
    try:
        yield
    finally:
        with torch.no_grad():
            for up, values in zip(ups, saved, strict=True):
                up.copy_(values)


@contextmanager
def _within_the_plan(model: Model) -> Iterator[None]:
    """Recompute activations if the run does. Transformers does so only in blocks that are in training mode."""
    blocks = decoder_blocks(model.transformer) if model.recomputes else []
    for block in blocks:
        block.training = True  # Not their children, so dropout stays off.
    try:
        yield
    finally:
        model.eval()


def _logits(model: Model, pack: Pack, *, backward: bool) -> Tensor:
    def scorer(logits: Tensor, chunk: Chunk, scale: float | None) -> tuple[Terms, Tensor | None]:
        first_logits = logits[chunk.target_rows, :2048].float()
        terms, grad = cross_entropy(logits, chunk, scale)
        return terms | {"logits": first_logits}, grad

    with torch.set_grad_enabled(backward):
        loss, terms = model(model.batch(pack), scorer, 1.0 if backward else None)
    if loss is not None:
        loss.backward()
    return terms["logits"].cpu()[np.lexsort((pack.targets.offsets, pack.targets.examples))]


def _take_gradients(model: Model) -> Tensor:
    grads = (each.grad for each in model.trainable().values() if each.grad is not None)
    return torch.cat([torch.zeros(1), *(local_part(grad).flatten()[:50_000].float().cpu() for grad in grads)])


def _outcome(model: Model, paths: FastPaths, stretch: int = 1) -> tuple[Tensor, Tensor]:
    """The logits and gradients of Luthier's way to a loss."""
    with model.using(paths):
        cut = tree_packs if paths.tree else padded_packs
        (pack,) = cut(_examples(model, stretch), 1000 * stretch)
        try:
            return _logits(model, pack, backward=bool(model.trainable())), _take_gradients(model)
        finally:
            model.zero_grad()


def _plain_outcome(model: Model) -> tuple[Tensor, Tensor]:
    """The plain model's logits and gradients, with none of Luthier's loss code."""
    (pack,) = padded_packs(_examples(model), 1000)
    with model.using(FastPaths()), torch.set_grad_enabled(bool(model.trainable())):
        try:
            loss, logits = model.plain_loss(pack)
            if loss.requires_grad:
                loss.backward()
            in_example_order = np.lexsort((pack.targets.offsets, pack.targets.examples))
            return logits.detach()[:, :2048].cpu()[in_example_order], _take_gradients(model)
        finally:
            model.zero_grad()


def _rounds_activations(model: Model) -> bool:
    """Whether it uses LLM.int8(), which rounds each layer's input and treats outliers pack by pack."""
    return bool(getattr(model.transformer, "is_loaded_in_8bit", False))


def tolerances(model: Model) -> tuple[float, float]:
    return TOLERANCES[torch.bfloat16 if _rounds_activations(model) else model.compute_dtype]


def difference(values: Tensor, reference: Tensor) -> float:
    if values.shape != reference.shape:
        return float("inf")
    return float((values - reference).norm() / reference.norm().clamp_min(1e-20))


def _require_rows_apart(model: Model, paths: FastPaths) -> None:
    """Raise if changing one row moves another. Such a leak can be smaller than 16-bit rounding."""
    (pack,) = tree_packs(_examples(model), 1000)
    with model.using(paths):
        before = _logits(model, pack, backward=False)
        first_root_ends = int(pack.subtree_ends[0])  # type: ignore[index]
        pack.tokens[0, :first_root_ends] = pack.tokens[0, :first_root_ends][::-1]
        after = _logits(model, pack, backward=False)
    in_example_order = np.lexsort((pack.targets.offsets, pack.targets.examples))
    untouched = torch.from_numpy(np.flatnonzero(pack.targets.slots[in_example_order] >= first_root_ends))
    # Experts see other tokens beside theirs in a product, which may round differently.
    has_experts = any("expert" in name for name, _ in model.named_modules())
    most = tolerances(model)[0] / (1 if _rounds_activations(model) else 10 if has_experts else 1e4)
    if difference(after[untouched], before[untouched]) > max(most, 1e-6):
        raise Unsupported(CARRIES_STATE)


def _require_causal(model: Model) -> None:
    """Refuse a model in which a token sees later ones, as PaliGemma's do. It would learn to copy its answers."""
    (pack,) = padded_packs(_examples(model)[:1], 1000)
    half = pack.tokens.shape[1] // 2
    with model.using(FastPaths()), torch.no_grad():
        before = model.plain_loss(pack)[1][:half]
        pack.tokens[0, half:] = pack.tokens[0, 0]
        after = model.plain_loss(pack)[1][:half]
    if difference(after, before) > tolerances(model)[0] / 10:
        cause = "reads its text in both directions, so it is not a causal language model."
        raise InputError(model.model_spec.source.name, cause, "Pick another.", key="model.name")


def _own_objection(model: Model, paths: FastPaths, reference: tuple[Tensor, Tensor], stretch: int) -> str | None:
    try:
        if paths.tree and stretch == 1:
            _require_rows_apart(model, paths)
        outcome = _outcome(model, paths, stretch)
    except Exception as error:  # An unknown architecture may fail in any way; it is then run plainly.
        if is_out_of_memory(error):
            raise  # That says nothing about the path, and must not be remembered.
        forget_unfinished_pass(model)
        return first_line(error)
    for what, ours, plain, most in zip(("logits", "gradients"), outcome, reference, tolerances(model), strict=True):
        if not (found := difference(ours, plain)) <= most:
            return f"its {what} differ from the plain model's by {found:.1%}"
    return None


def _objection(model: Model, paths: FastPaths, reference: tuple[Tensor, Tensor], stretch: int = 1) -> str | None:
    own = _own_objection(model, paths, reference, stretch)
    return next(filter(None, model.world.gather(own)), None) if model.sharded else own


def _unseen_window(model: Model) -> int | None:
    """A window that the config names but no layer hands over. The probe's rows are too short to meet it."""
    with model.using(FastPaths(tree=True)), torch.no_grad():
        batch = model.batch(tree_packs(_examples(model)[:1], 1000)[0])
        model(batch, cross_entropy)
    config = model.model_spec.text_config
    assert batch.tree is not None
    if set(getattr(config, "layer_types", None) or ["unknown"]) == {"full_attention"}:
        return None
    windows = [getattr(layer, name, None) for layer in model.model_spec.layers for name in WINDOW_SETTINGS]
    sizes = {size for size in windows if isinstance(size, int) and size > 0}
    return min(sizes - batch.tree.windows_seen, default=None)


def _probe(model: Model) -> dict[str, Any]:
    with _adapters_switched_on(model):
        reference = _plain_outcome(model)
        switches: dict[str, Any] = dict.fromkeys(_to_try(model, FastPaths(), Check.ONCE), True)
        wanted = FastPaths(**switches)._replace(head=measure_head(model, _examples(model)[0]))
        objections = {} if wanted.head else {"head": "what it does to its logits is not a scale or a soft cap"}
        if model.model_spec.has_recurrent_layers:  # Trying it would leave a slight leak to a tolerance.
            wanted, objections["tree"] = wanted._replace(tree=False), CARRIES_STATE
        paths = wanted
        if _objection(model, wanted, reference):
            paths = FastPaths()
            if objection := _objection(model, paths, reference):
                cause = f"Luthier's loss is wrong for this model even without fast paths: {objection}."
                raise RunError(f"{cause} Report this.")
            for name in (name for name in _to_try(model, paths, Check.ONCE) if name not in objections):
                candidate = paths._replace(**{name: getattr(wanted, name)})
                if objection := _objection(model, candidate, reference):
                    objections[name] = objection
                else:
                    paths = candidate
        if "native" in _to_try(model, paths, Check.ONCE):  # It builds on the others.
            if objection := _objection(model, paths._replace(native=True), reference):
                objections["native"] = objection
            else:
                paths = paths._replace(native=True)
    return {"paths": paths._asdict(), "objections": objections, "window": _unseen_window(model) if paths.tree else None}


def _suits_native(model: Model) -> bool:
    return suits_native(model.runtime, model.model_spec, model.device) and not model.sharded


def _to_try(model: Model, paths: FastPaths, check: Check) -> list[str]:
    """The paths with that check which this device and these settings call for."""
    is_capped = bool(getattr(model.model_spec.text_config, "attn_logit_softcapping", None))
    wants_int8 = model.runtime.precision == "int8" and hasattr(model.network, "peft_config")  # Only frozen weights.
    is_whole = not (model.sharded or model.runtime.device_map or model.runtime.compile)
    wishes = model.runtime.compile, _suits_native(model), wants_int8, is_whole and has_llama_blocks(model.model_spec)
    site = Site(model.device, model.compute_dtype, is_capped, paths, *wishes)
    return [name for name, path in TABLE.items() if path.check is check and path.applies(site)]


TILE = 128
"""The most queries or keys that an attention kernel takes at once."""


def _add_compiled_paths(
    model: Model, paths: FastPaths, objections: dict[str, str], names: Collection[str]
) -> FastPaths:
    if not set(names).intersection(_to_try(model, paths, Check.EVERY_START)):
        return paths
    # Rows of over two tiles meet whole, partial and skipped ones. Together they must not outgrow a pack.
    longest = min(model.model_spec.context or 2 * TILE, model.model_spec.rope_changes_above or 9 * TILE)
    stretch = max(2, min(TILE // 4, longest // 9, model.runtime.pack_tokens // 24))
    with _adapters_switched_on(model), _within_the_plan(model):
        reference = _outcome(model, paths, stretch)
        for name in names:
            if name not in _to_try(model, paths, Check.EVERY_START):
                continue
            candidate = paths._replace(**dict[str, Any]({name: True}))
            if objection := _objection(model, candidate, reference, stretch):
                objections[name] = objection
            else:
                paths = candidate
    return paths


PASSAGE = """A violin is made from about seventy pieces of wood. The top is spruce, which is light and stiff along its
grain, and the back, the ribs and the neck are maple. Anna bought 12 wedges of spruce at $45 each, so she paid $540. She
kept them in the loft for ten years before she cut the first one.

Question: Why does the wood have to dry for so long?
Answer: Wet wood shrinks as it dries, and a top that was glued too early would crack.

{"customer": "Tom Reed", "instrument": "viola", "repair": "new bridge", "due": "14 March"}"""
LEAST_COSINE = 0.98


def _passage_gradient(model: Model, paths: FastPaths) -> Tensor:
    """On real text, since it is real text's outliers that integers lose."""
    vocabulary = model.model_spec.vocabulary
    tokens = np.array(vocabulary.encode(PASSAGE)[: model.model_spec.context], np.int32) % vocabulary.size
    (pack,) = tree_packs([Example(tokens, np.minimum(np.arange(len(tokens)), 1).astype(np.float32))], len(tokens))
    with model.using(paths):
        try:
            _logits(model, pack, backward=True)
            return _take_gradients(model)
        finally:
            model.zero_grad()


def cosine_of(found: Tensor, reference: Tensor) -> float:
    # Over millions of numbers `sum` stays exact to about 1e-6, and `@` is off in the third digit.
    return float((found * reference).sum() / (found.square().sum() * reference.square().sum()).sqrt())


def _add_int8(model: Model, paths: FastPaths, objections: dict[str, str]) -> FastPaths:
    """Take as much in integers as leaves the gradient's direction alone."""
    if not _to_try(model, paths, Check.BY_GRADIENT) or not model.trainable():
        return paths
    with _adapters_switched_on(model):
        reference = _passage_gradient(model, paths)
        for ways in ("both", "backward"):
            cosine = cosine_of(_passage_gradient(model, paths._replace(int8=ways)), reference)
            if cosine >= LEAST_COSINE:
                return paths._replace(int8=ways)
    objections["int8"] = f"their gradient has a cosine of {cosine:.3f} with the true one, and {LEAST_COSINE} is needed"
    return paths


LIVE_SETTINGS = ("attention_dropout", "lora_bias")
"""Of modules. The CPU kernels depend on them, and the config does not tell them."""


def verdict_key(model: Model) -> list[Any]:
    """All that a probe's verdict depends on."""
    return [
        machine_key(model.device),
        [code_digest("kernels", "model", "weights", "sequences"), transformers.__version__, peft.__version__],
        model.transformer.config.to_dict(),
        [model.runtime.floats, model.runtime.matmul, _suits_native(model), fingerprint()],
        [(name, type(each).__name__, *map(vars(each).get, LIVE_SETTINGS)) for name, each in model.named_modules()],
        list(model.trainable()),
    ]


def choose_fast_paths(model: Model, longest: int | None, *, remember: bool = True) -> list[str]:
    """Switch on every fast path that proves exact for rows of up to `longest` tokens, and return notices.

    Without `longest` the model will only answer, and paths that only packs use are not tried.
    """
    if is_multimodal(model.transformer.config) and longest is not None:
        _require_causal(model.eval())
    if not model.runtime.fast_path:
        return []
    model.eval()
    key = verdict_key(model)
    verdict = remembered("probes", key, lambda: _probe(model)) if remember and not model.sharded else _probe(model)
    head, objections = verdict["paths"]["head"], dict(verdict["objections"])
    paths = FastPaths(**verdict["paths"] | {"head": head and tuple(head)})
    model.unseen_window, model.objections = verdict["window"], objections
    if longest is None:
        model.use(_add_compiled_paths(model, paths, objections, ["gpu_blocks", "graphs"]))
        return []
    if verdict["window"] is not None and verdict["window"] < longest:
        paths = paths._replace(tree=False, native=False)
        objections["tree"] = f"its layers do not say which of them have the window of {verdict['window']} tokens"
    model.use(_add_compiled_paths(model, _add_int8(model, paths, objections), objections, TABLE))
    return [f"{TABLE[name].when_off}: {objection}." for name, objection in objections.items()]
