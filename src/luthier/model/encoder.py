"""An encoder with a head: from texts to their windows, their mean embeddings and their scores.

No dropout is used, in training either. The frozen layers' outputs can then be computed once for all epochs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from luthier.data.chat.vocabulary import TextRow
from luthier.errors import first_line
from luthier.hardware.devices import DTYPES, is_out_of_memory
from luthier.hardware.world import World
from luthier.kernels.cpu.encoder import NativeEncoder
from luthier.kernels.cpu.library import why_missing
from luthier.kernels.table import FastPaths
from luthier.model.heads import UNRELATED_TEXTS, Decision, NumberHead, TaskHead, head_for
from luthier.model.probe import LEAST_COSINE, cosine_of, difference
from luthier.model.runtime import suits_native
from luthier.model.scoring import Scores
from luthier.recipe.resolved import ResolvedRuntime
from luthier.runs.results import ScoreSummary
from luthier.tasks.task import Task
from luthier.weights.encoder_files import read_head, write_head
from luthier.weights.loading import decoder_blocks, load_network
from luthier.weights.model_spec import ModelSpec

Window = tuple[int, ...]
PROBE_TEXTS = ("Yes.", "The kernels have to agree with the plain model on texts of several lengths.", "So do 3 or 4.")
MOST_PADDING = 1.5


class WindowCutter:
    """Cuts a text into windows of about equal length, each between the tokenizer's opening and closing tokens."""

    def __init__(self, model_spec: ModelSpec, window: int) -> None:
        self._tokenizer = tokenizer = model_spec.vocabulary.tokenizer
        whole, inner = tokenizer("a")["input_ids"], tokenizer("a", add_special_tokens=False)["input_ids"]
        start = next(at for at in range(len(whole)) if whole[at : at + len(inner)] == inner)
        self._opening, self._closing = whole[:start], whole[start + len(inner) :]
        self._room = window - len(self._opening) - len(self._closing)

    def __call__(self, texts: Sequence[str]) -> list[list[Window]]:
        found = []
        for tokens in (
            self._tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"] if texts else ()
        ):
            count = max(1, -(-len(tokens) // self._room))
            parts = (tokens[len(tokens) * at // count : len(tokens) * (at + 1) // count] for at in range(count))
            found.append([(*self._opening, *part, *self._closing) for part in parts])
        return found


class TextEncoder(nn.Module):
    def __init__(self, model_spec: ModelSpec, runtime: ResolvedRuntime, world: World, window: int) -> None:
        super().__init__()
        self.model_spec, self.runtime, self.world, self.device = model_spec, runtime, world, world.device
        self.window, self.windows_of = window, WindowCutter(model_spec, window)
        self.network = load_network(model_spec, torch.float32, self.device).eval().requires_grad_(False)
        self.blocks = decoder_blocks(self.network)
        self.compute_dtype, self.pack_tokens = DTYPES[runtime.floats], runtime.pack_tokens
        self.notices: list[str] = []
        self._first_tuned = self._past_tuned = len(self.blocks)
        self._trains_in_int8 = False
        self._below: dict[Window, Tensor] = {}
        self._native: NativeEncoder | None = None
        if suits_native(runtime, model_spec, self.device) and not why_missing() and (reason := self._try_kernels()):
            self._native = None
            self.notices.append(f"Luthier's CPU kernels are off, since {reason}.")

    @torch.no_grad()
    def _try_kernels(self) -> str | None:
        windows = [window for each in self.windows_of(PROBE_TEXTS) for window in each]
        try:
            self._native = NativeEncoder(self.network, self.blocks, self.compute_dtype, self.runtime.matmul)
            ours = self._native_sums(windows)
        except Exception as error:  # A changed architecture may fail in any way.
            if is_out_of_memory(error):
                raise
            return first_line(error)
        found = difference(ours, self._plain_sums(windows))
        is_rounding = found < (1e-3 if self.compute_dtype == torch.float32 else 0.05)
        return None if is_rounding else f"their embeddings differ from the plain model's by {found:.1%}"

    @property
    def is_native(self) -> bool:
        return self._native is not None

    @property
    def has_int8(self) -> bool:
        return self.is_native and self.runtime.precision == "int8"

    def tune(self, layers: int, frozen_top: int = 0) -> None:
        """Make the matrices of that many layers trainable: the last, but for those of the frozen top."""
        self._past_tuned = len(self.blocks) - frozen_top
        self._first_tuned = self._past_tuned - layers
        for parameter in nn.ModuleList(self.blocks[self._first_tuned : self._past_tuned]).parameters():
            parameter.requires_grad_(parameter.ndim > 1)
        if frozen_top and self.has_int8:
            self._try_int8()

    @torch.enable_grad()
    def _try_int8(self) -> None:
        """The frozen top is trained through in integers, if that leaves the gradient's direction alone."""
        tuned = [each for each in self.network.parameters() if each.requires_grad]

        def gradient(*, in_int8: bool) -> Tensor:
            self._trains_in_int8 = in_int8
            spread = torch.pdist(self.embeddings(self.windows_of(UNRELATED_TEXTS))).sum()
            return torch.cat([each.flatten() for each in torch.autograd.grad(spread, tuned)])

        true, found = gradient(in_int8=False), gradient(in_int8=True)
        cosine = cosine_of(found, true)
        if not cosine >= LEAST_COSINE:
            self._trains_in_int8 = False
            self.notices.append(f"Products in int8 are off, since their gradient has a cosine of {cosine:.3f}.")

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.compute_dtype, enabled=self.compute_dtype != torch.float32)

    def _plain_sums(self, windows: Sequence[Window]) -> Tensor:
        pad = self.model_spec.vocabulary.tokenizer.pad_token_id or 0
        tokens = nn.utils.rnn.pad_sequence(list(map(torch.tensor, windows)), True, pad).to(self.device)
        mask = (torch.arange(tokens.shape[1]) < torch.tensor(list(map(len, windows)))[:, None]).to(self.device)
        with self._autocast():
            hidden: Tensor = self.network(input_ids=tokens, attention_mask=mask.long())[0]
        return (hidden.float() * mask[:, :, None]).sum(1)

    @torch.no_grad()
    def _frozen_outputs(self, windows: Sequence[Window]) -> Tensor:
        assert self._native is not None
        if all(each in self._below for each in windows):
            return torch.cat([self._below[each] for each in windows])
        return self._native.through(self._native.embedded(windows), list(map(len, windows)), slice(self._first_tuned))

    def _native_sums(self, windows: Sequence[Window]) -> Tensor:
        assert self._native is not None
        lengths = list(map(len, windows))
        tuned, top = slice(self._first_tuned, self._past_tuned), slice(self._past_tuned, None)
        hidden = self._native.through(self._frozen_outputs(windows), lengths, tuned)
        if self._past_tuned < len(self.blocks):  # Scores and answers use the real weights.
            hidden = self._native.through(hidden, lengths, top, in_int8=self._trains_in_int8 and hidden.requires_grad)
        owners = torch.repeat_interleave(torch.tensor(lengths))
        return torch.zeros(len(windows), hidden.shape[1]).index_add(0, owners, hidden.float())

    def _packs(self, windows: Sequence[Window]) -> Iterator[list[int]]:
        """The windows' places, pack by pack. The plain model pads, so it gets windows of like length together."""
        order = range(len(windows)) if self._native else sorted(range(len(windows)), key=lambda at: -len(windows[at]))
        pack, tokens = list[int](), 0
        for at in order:
            tokens += len(windows[at])
            size = tokens if self._native or not pack else len(windows[pack[0]]) * (len(pack) + 1)
            if pack and (size > self.pack_tokens or (self.device.type == "cpu" and size > MOST_PADDING * tokens)):
                yield pack
                pack, tokens = [], len(windows[at])
            pack.append(at)
        yield pack

    def remember(self, texts: Sequence[str]) -> None:
        """Keep what the frozen layers make of these texts. Its rounding depends on which are given together."""
        if self._native and self._first_tuned and texts:
            windows = list(dict.fromkeys(window for each in self.windows_of(texts) for window in each))
            for pack in ([windows[at] for at in places] for places in self._packs(windows)):
                self._below.update(zip(pack, self._frozen_outputs(pack).split(list(map(len, pack))), strict=True))

    def embeddings(self, texts: Sequence[list[Window]]) -> Tensor:
        """Each text's mean over the tokens of all its windows, at unit length."""
        windows = [window for each in texts for window in each]
        owners = torch.repeat_interleave(torch.tensor(list(map(len, texts)))).to(self.device)
        sums, sums_of = torch.zeros(len(texts), self.model_spec.width, device=self.device), self._plain_sums
        sums_of = self._native_sums if self._native else sums_of
        # A text that is longer than a pack keeps the activations of one pack at a time.
        recomputes = torch.is_grad_enabled() and sum(map(len, windows)) > self.pack_tokens
        for places in self._packs(windows):
            pack = [windows[at] for at in places]
            found = checkpoint(sums_of, pack, use_reentrant=False) if recomputes else sums_of(pack)
            sums = sums.index_add(0, owners[places], found)
        return nn.functional.normalize(sums)

    @torch.no_grad()
    def embed(self, texts: Sequence[str], count_up: Callable[[int], None] | None = None) -> Tensor:
        remaining, parts = iter(texts), [torch.empty(0, self.model_spec.width, device=self.device)]
        while some := list(islice(remaining, 512)):
            parts.append(self.embeddings(self.windows_of(some)))
            if count_up:
                count_up(sum(map(len, parts)))
        return torch.cat(parts)


@dataclass
class HeadScores(Scores):
    """An encoder's scores on some rows, which say all that it would answer."""

    scores: Tensor = field(kw_only=True)
    targets: Tensor = field(kw_only=True)
    decisions: list[Decision] = field(kw_only=True)
    is_regression: bool = field(kw_only=True)

    def summary(self) -> ScoreSummary:
        meaningless = ["perplexity", "token_accuracy"]
        if self.is_regression:  # A number counts as right when it is near.
            meaningless += ["exact_match", "exact_match_interval"]
        return cast(ScoreSummary, {key: value for key, value in super().summary().items() if key not in meaningless})


class EncoderModel(TextEncoder):
    """It has the head that its folder holds, or else one that knows only the labels' names."""

    sharded = False

    def __init__(self, model_spec: ModelSpec, runtime: ResolvedRuntime, world: World, window: int, task: Task) -> None:
        super().__init__(model_spec, runtime, world, window)
        self.head: TaskHead = head_for(task, model_spec.width).to(self.device)
        if stored := read_head(Path(model_spec.source.name)):
            self.head.take(stored)
        self.head.begin(self.embed)
        self.paths = FastPaths(native=self.is_native)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    @cached_property
    def _trained(self) -> list[nn.Parameter]:
        return list(self.trainable().values())

    def drop_gradients(self) -> None:
        for parameter in self._trained:
            parameter.grad = None

    @torch.no_grad()
    def scores_of(self, texts: Sequence[str], count_up: Callable[[int], None] | None = None) -> Tensor:
        return self.head.scores(self.embed(texts, count_up)).cpu()

    def scores_in_int8(self, texts: Sequence[str]) -> Tensor:
        assert self._native is not None
        usual = self._native.arithmetic
        self._native.arithmetic = usual._replace(int8_forward=True)
        try:
            return self.scores_of(texts)
        finally:
            self._native.arithmetic = usual

    def assess(self, rows: Sequence[TextRow], scores: Tensor) -> HeadScores:
        targets, decisions = self.head.targets([row.answer for row in rows]).cpu(), self.head.decide(scores)
        weights = np.array([row.weight for row in rows])
        right = [self.head.task.is_right(each.answer, row.answer) for each, row in zip(decisions, rows, strict=True)]
        sums = {
            "weight": weights,
            "targets": np.ones(len(rows)),
            "correct": np.array(right, float),
            "cross_entropy": self.head.losses(scores, targets).numpy() * weights,
        }
        is_regression = isinstance(self.head, NumberHead)
        return HeadScores(sums, scores=scores, targets=targets, decisions=decisions, is_regression=is_regression)

    def save(self, folder: Path, layout: str) -> None:
        try:
            self.network.save_pretrained(folder)
        except SafetensorError as error:
            raise OSError(str(error)) from None
        write_head(folder, self.head.stored(), self.window, layout)
