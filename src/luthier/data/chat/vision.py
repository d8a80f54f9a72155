"""The families that see pictures: how each sizes a picture, and which tokens stand for it in a prompt."""

from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from luthier.data.chat.saved_template import Templates
from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.pictures import Picture, find, padded, pictures_in, split_at_pictures
from luthier.data.rows import BadRow
from luthier.errors import InputError, first_line
from luthier.sequences.pictures import spans_in, spelt
from luthier.storage import digest, read_json, write_json

RATIO_KEY = "luthier_picture_ratio"
"""In a saved processor's settings. Transformers keeps it, and does nothing with it."""


class Layout(NamedTuple):
    """The tokens for a picture of some size."""

    frame: str
    """The text around its parts, with {} for each."""
    part_tokens: int
    columns: int = 0

    @property
    def parts(self) -> int:
        return self.frame.count("{}")

    @property
    def tokens(self) -> int:
        return self.parts * self.part_tokens


@dataclass
class Vision:
    """A model's own image processor, which is loaded on first use."""

    config: Any
    source: str
    options: dict[str, Any]
    """For loading from there."""
    size: int | None = None
    """The longest edge. `None` leaves the processor as it is stored."""
    asked_ratio: int | None = None

    stretches: ClassVar[bool] = True
    has_grid_positions: ClassVar[bool] = False
    attends_both_ways: ClassVar[bool] = False
    patches_per_token: ClassVar[int] = 16

    def __post_init__(self) -> None:
        self._layouts: dict[tuple[int, int], Layout] = {}

    @property
    def marker_id(self) -> int:
        """The token that the chat template writes for a picture."""
        return int(self.config.image_token_id)

    @property
    def sizes(self) -> list[int]:
        """Those worth choosing among, the smallest first."""
        return [512, 1024, 1536, 2048]

    def _settings_for(self, own: dict[str, Any], size: int) -> dict[str, Any]:
        """What to change among the processor's settings."""
        return {}

    def _layout(self, inputs: Any, tokenizer: Any) -> Layout:
        raise NotImplementedError

    def _loaded(self, **changes: Any) -> Any:
        from transformers import AutoImageProcessor

        try:
            return AutoImageProcessor.from_pretrained(self.source, **self.options, **changes)
        except Exception as error:  # The Hub client and each processor raise their own.
            cause = f"its image processor cannot be loaded ({first_line(error)})."
            raise InputError(self.source, cause, "Check that it has a preprocessor_config.json.") from None

    @cached_property
    def _changes(self) -> dict[str, Any]:
        return self._settings_for(self._loaded().to_dict(), self.size) if self.size else {}

    @cached_property
    def processor(self) -> Any:
        return self._loaded(**self._changes)

    @property
    def ratio(self) -> int | None:
        return self.asked_ratio or getattr(self.processor, RATIO_KEY, None)

    @property
    def _padding(self) -> dict[str, int]:
        return {RATIO_KEY: self.ratio} if self.ratio else {}

    @cached_property
    def fingerprint(self) -> str:
        return digest([type(self.processor).__name__, self.processor.to_dict() | self._padding])

    @property
    def identity(self) -> str | None:
        """The same, or `None` for a checkpoint without a processor, which can still be trained on text."""
        with suppress(InputError):
            return self.fingerprint
        return None

    def _processed(self, image: Any) -> Any:
        return self.processor(images=[image], return_tensors="pt")

    def inputs(self, image: Any) -> Any:
        return self._processed(padded(image, self.ratio))

    def layout(self, picture: Picture, tokenizer: Any) -> Layout:
        from PIL import Image

        if picture.size not in self._layouts:
            try:
                self._layouts[picture.size] = self._layout(self.inputs(Image.new("RGB", picture.size)), tokenizer)
            except ValueError as error:
                raise BadRow(f"the model cannot take the picture {picture.name} ({first_line(error)})") from None
        return self._layouts[picture.size]

    def save_size(self, folder: Path) -> None:
        """Into the processor's files there, so that other tools size pictures as training did."""
        if not (self._changes or self.asked_ratio):
            return
        changes = self._changes | self._padding
        if (path := folder / "preprocessor_config.json").is_file():
            write_json(path, read_json(path) | changes)
        if (path := folder / "processor_config.json").is_file() and "image_processor" in (stored := read_json(path)):
            write_json(path, stored | {"image_processor": stored["image_processor"] | changes})


class SmolVlm(Vision):
    """It squeezes a picture into one square tile, or cuts it into several and adds such a tile of the whole."""

    @property
    def sizes(self) -> list[int]:
        return [tiles * self.config.vision_config.image_size for tiles in range(1, 5)]

    def _settings_for(self, own: dict[str, Any], size: int) -> dict[str, Any]:
        tile = own["max_image_size"]["longest_edge"]
        return {"size": {"longest_edge": max(size, tile)}, "do_image_splitting": size > tile}

    def _processed(self, image: Any) -> Any:
        return self.processor(images=[[image]], return_tensors="pt", return_row_col_info=True)

    def _layout(self, inputs: Any, tokenizer: Any) -> Layout:
        tower, around = self.config.vision_config, "<fake_token_around_image>"
        rows, columns = (range(1, int(inputs[name][0][0]) + 1) for name in ("rows", "cols"))
        lines = ["".join(f"{around}<row_{row}_col_{column}>{{}}" for column in columns) + "\n" for row in rows]
        frame = "".join(lines) + "\n" * bool(lines) + f"{around}<global-img>{{}}{around}"
        return Layout(frame, (tower.image_size // tower.patch_size // self.config.scale_factor) ** 2)


class QwenVl(Vision):
    """It keeps a picture's proportions, and gives each token its row and its column."""

    stretches, has_grid_positions, patches_per_token = False, True, 4

    def _settings_for(self, own: dict[str, Any], size: int) -> dict[str, Any]:
        pixels = {"shortest_edge": min(own["size"]["shortest_edge"], size**2), "longest_edge": size**2}
        return {"size": pixels, "min_pixels": pixels["shortest_edge"], "max_pixels": pixels["longest_edge"]}

    def _layout(self, inputs: Any, tokenizer: Any) -> Layout:
        _, rows, columns = (inputs["image_grid_thw"][0] // self.processor.merge_size).tolist()
        return Layout("{}", rows * columns, columns)


class Gemma3(Vision):
    """Every picture is squeezed into a square of one size."""

    attends_both_ways = True

    @property
    def sizes(self) -> list[int]:
        return [self.config.vision_config.image_size]

    @property
    def marker_id(self) -> int:
        return int(self.config.boi_token_id)

    def _processed(self, image: Any) -> Any:
        return self.processor(images=[image], return_tensors="pt", do_pan_and_scan=False)

    def _layout(self, inputs: Any, tokenizer: Any) -> Layout:
        opening, closing = tokenizer.convert_ids_to_tokens([self.config.boi_token_id, self.config.eoi_token_id])
        return Layout(f"\n\n{opening}{{}}{closing}\n\n", self.config.mm_tokens_per_image)


FAMILIES: dict[str, type[Vision]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), SmolVlm),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl"), QwenVl),
    "gemma3": Gemma3,
}


class _Encoding(NamedTuple):
    """Of a text whose pictures were written out. Offsets are those of the text as it was given."""

    ids: list[int]
    of_written: Any
    written_edges: list[int]
    given_edges: list[int]
    """Where each stretch of text and each picture begins, and where the last ends."""

    def _given(self, offset: int) -> int:
        at = min(bisect_right(self.written_edges, offset), len(self.given_edges) - 1)
        return min(self.given_edges[at - 1] + offset - self.written_edges[at - 1], self.given_edges[at])

    def token_to_chars(self, index: int) -> tuple[int, int]:
        start, end = self.of_written.token_to_chars(index)
        return self._given(start), self._given(end)


@dataclass(kw_only=True)
class PictureVocabulary(Vocabulary):
    """It encodes a reference to a picture as the processor would lay that picture out, and decodes it back."""

    vision: Vision

    sees_pictures = True

    @property
    def picture_token(self) -> int | None:
        return self.vision.marker_id

    def with_chat_template(self, template: Templates) -> Vocabulary:
        return replace(self, tokenizer=super().with_chat_template(template).tokenizer, has_own_template=True)

    def save(self, folder: Path) -> None:
        super().save(folder)
        self.vision.save_size(folder)

    def layout(self, picture: Picture) -> Layout:
        return self.vision.layout(picture, self.tokenizer)

    def _written(self, piece: str | Picture) -> str:
        if isinstance(piece, str):
            return piece
        layout, token = self.layout(piece), self.tokenizer.convert_ids_to_tokens(self.vision.config.image_token_id)
        return layout.frame.replace("{}", token * layout.part_tokens)

    def _with_keys(self, ids: Sequence[int], pictures: Sequence[Picture]) -> list[int]:
        runs = [
            spelt(picture.key, part, layout.columns, layout.part_tokens)
            for picture, layout in zip(pictures, map(self.layout, pictures), strict=True)
            for part in range(layout.parts)
        ]
        tokens = np.array(ids)
        if (stands_in := tokens == self.vision.config.image_token_id).sum() != sum(map(len, runs)):
            raise BadRow("its text holds the model's own token for a picture")
        tokens[stands_in] = np.concatenate(runs)
        return list(tokens.tolist())

    def _encoding(self, text: str) -> _Encoding:
        pieces = split_at_pictures(text)
        written = list(map(self._written, pieces))
        (encoding,) = super().encodings(["".join(written)])
        edges = (list(accumulate((len(str(each)) for each in texts), initial=0)) for texts in (written, pieces))
        return _Encoding(self._with_keys(encoding.ids, pictures_in([text])), encoding, *edges)

    def encodings(self, texts: list[str]) -> Sequence[Any]:
        found = {at: self._encoding(text) for at, text in enumerate(texts) if pictures_in([text])}
        plain = iter(super().encodings([text for at, text in enumerate(texts) if at not in found]))
        return [found[at] if at in found else next(plain) for at in range(len(texts))]

    def encode(self, text: str) -> list[int]:
        return self._encoding(text).ids if pictures_in([text]) else super().encode(text)

    def _without_frames(self, text: str, tokens: Any) -> str:
        for picture in filter(None, {find(span.key) for span in spans_in(tokens)}):
            text = text.replace(self.layout(picture).frame.replace("{}", str(picture)), str(picture))
        return text

    def decode(self, tokens: Any) -> str:
        tokens, pieces = list(tokens), []
        for is_picture, run in groupby(tokens, lambda token: token < 0):
            ids = list(run)
            pieces += [f"[picture {span.key}]" for span in spans_in(ids)] if is_picture else [super().decode(ids)]
        return self._without_frames("".join(pieces), tokens)

    def decode_escaped(self, tokens: Sequence[int]) -> str:
        return self._without_frames(super().decode_escaped(tokens), tokens)
