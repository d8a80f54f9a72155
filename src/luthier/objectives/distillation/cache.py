"""A teacher's likeliest tokens on disk, filed under each example's content so that any run can reuse them."""

import hashlib
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from luthier import migrations
from luthier.kernels.batch import Chunk
from luthier.kernels.chunked_head import Terms
from luthier.model.packed_step import packer_for
from luthier.model.root import Model
from luthier.sequences.rows import Example, singly
from luthier.storage import atomic_file, files_digest, write_atomically

CACHE_VERSION = 1
TINY = 1e-30
ENTRY = np.dtype([("key", "V16"), ("start", "<u4"), ("mass", "<f4")])


def top_and_rest(logits: Tensor, temperature: float, count: int) -> tuple[Tensor, Tensor]:
    """The likeliest tokens, and their log-probabilities followed by that of all the others together."""
    log_probabilities = (logits.float() / temperature).log_softmax(-1)
    top, tokens = log_probabilities.topk(count)
    rest = log_probabilities.exp_().scatter_(-1, tokens, 0).sum(-1, keepdim=True)
    return tokens, torch.cat([top, rest.clamp_min(TINY).log()], -1)


def _key(example: Example) -> bytes:
    content = example.tokens.tobytes() + np.packbits(example.weights > 0).tobytes()
    return hashlib.blake2b(content, digest_size=16).digest()


def _save(path: Path, array: NDArray[Any]) -> None:
    with atomic_file(path) as staging, staging.open("wb") as file:
        np.save(file, array, allow_pickle=False)


@lru_cache(maxsize=64)
def _records(path: Path) -> NDArray[Any]:
    return np.load(path, mmap_mode="r", allow_pickle=False)


class TeacherCache:
    """Segments of records, one record per trained token. A segment counts once its index file exists."""

    def __init__(self, folder: Path, top_k: int, shared_tokens: int, temperature: float) -> None:
        self.folder, self.shared_tokens, self.temperature = folder, shared_tokens, temperature
        self.top_k = min(top_k, shared_tokens)
        # Ids are 16 bits, plus as few more as the vocabulary needs.
        self.high_bits = max(0, (shared_tokens - 1).bit_length() - 16)
        high_bytes = -(-self.top_k * self.high_bits // 8)
        self.record = np.dtype(
            [("low", "<u2", (self.top_k,)), ("log_p", "<f2", (self.top_k + 1,)), ("high", "u1", (high_bytes,))]
        )
        folder.mkdir(parents=True, exist_ok=True)
        self.damaged = 0
        self.refresh()

    def _sound_entries(self, path: Path) -> NDArray[Any] | None:
        index, checksum = path.with_suffix(".index"), path.with_suffix(".checksum")
        with suppress(OSError, ValueError, EOFError, IndexError, SyntaxError, TokenError), np.errstate(all="ignore"):
            if checksum.exists() and checksum.read_text() != files_digest([path, index]):
                return None
            entries: NDArray[Any] = np.load(index, allow_pickle=False)
            if _records(path).dtype != self.record or entries.dtype != ENTRY:
                return None
            if not checksum.exists():
                records = _records(path)
                if not migrations.is_sound_segment(records, entries, self._tokens(records), self.shared_tokens):
                    return None
                with suppress(OSError):
                    write_atomically(checksum, files_digest([path, index]))
            return entries
        return None

    def refresh(self) -> None:
        """Read which examples the folder holds. Damaged segments are removed, counted, and so computed again."""
        _records.cache_clear()
        self.entries: dict[bytes, tuple[Path, int, float]] = {}
        for path in (index.with_suffix(".npy") for index in sorted(self.folder.glob("[!.]*.index"))):
            if (entries := self._sound_entries(path)) is None:
                self.damaged += 1
                for suffix in (".index", ".npy", ".checksum"):
                    path.with_suffix(suffix).unlink(missing_ok=True)
                continue
            for key, start, mass in entries.tolist():
                self.entries.setdefault(key, (path, start, mass))

    def lacking(self, examples: Sequence[Example]) -> list[Example]:
        return list({key: each for each in examples if (key := _key(each)) not in self.entries}.values())

    def covered_mass(self, examples: Sequence[Example]) -> float:
        """The teacher's probability inside the top k, summed over the examples' trained tokens."""
        return sum(self.entries[_key(example)][2] for example in examples)

    @torch.no_grad()
    def add(self, teacher: Model, examples: Sequence[Example]) -> None:
        def keep_top(logits: Tensor, chunk: Chunk, scale: float | None) -> tuple[Terms, None]:
            tokens, log_probabilities = top_and_rest(logits[:, : self.shared_tokens], self.temperature, self.top_k)
            return {"tokens": tokens[chunk.target_rows], "log_p": log_probabilities[chunk.target_rows]}, None

        parts = []
        for pack in packer_for(teacher).packs(singly(examples)):
            _, terms = teacher(teacher.batch(pack), keep_top)
            top, log_p = terms["tokens"].cpu().numpy(), terms["log_p"].cpu().numpy()
            parts.append((pack.targets.examples, pack.targets.offsets, top, log_p))
        owners, offsets, tokens, log_probabilities = (np.concatenate(column) for column in zip(*parts, strict=True))
        records = np.empty(len(owners), self.record)
        records["low"], records["log_p"] = tokens & 0xFFFF, log_probabilities
        high = (tokens[..., None] >> (16 + np.arange(self.high_bits))) & 1
        records["high"] = np.packbits(high.astype(np.uint8).reshape(len(tokens), -1), axis=1)
        starts = np.cumsum([0, *np.bincount(owners)])[:-1].tolist()
        masses = np.bincount(owners, 1 - np.exp(log_probabilities[:, -1])).tolist()
        entries = list(zip(map(_key, examples), starts, masses, strict=True))
        path = self.folder / f"{len(self.entries):012}-{uuid.uuid4().hex[:8]}.npy"
        _save(path, records[np.lexsort((offsets, owners))])
        _save(path.with_suffix(".index"), np.array(entries, ENTRY))
        write_atomically(path.with_suffix(".checksum"), files_digest([path, path.with_suffix(".index")]))
        self.entries |= {key: (path, start, mass) for key, start, mass in entries}

    def look_up(
        self, examples: Sequence[Example], owners: NDArray[Any], offsets: NDArray[Any]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The top tokens and log-probabilities for the target at each offset of each owner."""
        records = np.empty(len(owners), self.record)
        for owner in np.unique(owners):
            path, start, _ = self.entries[_key(examples[owner])]
            own = owners == owner
            records[own] = _records(path)[start + np.searchsorted(examples[owner].trained, offsets[own])]
        return self._tokens(records), records["log_p"].astype(np.float32)

    def _tokens(self, records: NDArray[Any]) -> NDArray[np.int64]:
        bits = np.unpackbits(records["high"], axis=1, count=self.top_k * self.high_bits).astype(np.int64)
        high = bits.reshape(len(records), self.top_k, self.high_bits) << (16 + np.arange(self.high_bits))
        return records["low"].astype(np.int64) + high.sum(-1)
