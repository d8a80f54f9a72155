"""A run on pictures: its model, the size at which they are shown, and what the plan says of them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from statistics import fmean, median

from luthier.data.chat.vision import PictureVocabulary
from luthier.data.chat.vocabulary import TextBytes
from luthier.data.corpus.parsing import Reading
from luthier.data.corpus.preparing import Corpus
from luthier.data.corpus.store import for_source, with_sources
from luthier.data.pictures import Picture
from luthier.data.rows import Tally
from luthier.data.sources.files import find_files
from luthier.errors import InputError
from luthier.hardware.devices import find_device
from luthier.recipe.schema import DEFAULT_PICTURE_MODEL, Recipe
from luthier.recipe.stages import NOISE, split_stages
from luthier.runs.plans import PicturesSummary
from luthier.training.encoder_plan import rate_of_machine
from luthier.weights.loading import build_skeleton
from luthier.weights.model_spec import ModelSpec
from luthier.weights.towers import tower_names

SHRINKING_UNSEEN, TOWER_SHARE = 1.25, 0.4
"""The second is of `--minutes`."""
SIZES_LOOKED_AT, RATIO_THAT_READS = 32, 5


def begins_with_pictures(recipe: Recipe) -> bool:
    """From each source's first rows. It needs no tokenizer, since it helps to choose one."""
    for stage in split_stages(recipe):
        data = with_sources(stage.data, stage.data.sources, stage.data.split)
        for source in data.sources:
            with suppress(InputError):  # The plan meets the same error.
                reading = Reading(for_source(data, source, data.limit), TextBytes())
                if any(map(reading.begins_with_pictures, find_files(source, Tally(), stream=data.stream)[:1])):
                    return True
    return False


def with_model_for_pictures(recipe: Recipe) -> Recipe:
    if "name" in recipe.model.model_fields_set or recipe.model.start_from or not begins_with_pictures(recipe):
        return recipe
    return recipe.replace(model=recipe.model.replace(name=DEFAULT_PICTURE_MODEL))


def require_pictures_can(stage: Recipe) -> None:
    obstacles = {
        "teacher": ("A teacher", stage.teacher),
        "data.stream": ("--stream", stage.data.stream),
        "runtime.shard": ("--shard", stage.runtime.shard),
        NOISE: ("Prompt noise", stage.training.prompt_noise or stage.search == (NOISE,)),
        "objective": ("Learning from rewards", stage.objective == "grpo"),
    }
    for key, (name, is_asked_for) in obstacles.items():
        if is_asked_for:
            raise InputError(cause=f"{name} does not work with pictures.", fix="Leave it out.", key=key)


COORDINATES = re.compile(r"(bbox|box_|point_2d|<box>|coordinates)\D{0,20}\d|[\[(]\d+(, ?\d+){3}[\])]")


def notices_on_answers(corpus: Corpus) -> Iterator[str]:
    if any(map(COORDINATES.search, islice(corpus.answers.counts, 100))):
        yield (
            "The answers seem to hold coordinates. The model sees each picture resized, and is not told its size, "
            "so pixels can be learnt only if all pictures have one size. Otherwise give them as shares of a side."
        )


def notices_on_shapes(corpus: Corpus, model_spec: ModelSpec) -> Iterator[str]:
    ratio, vision = median(max(each.size) / min(each.size) for each in corpus.tally.pictures), model_spec.vision
    if vision and vision.stretches and not vision.ratio and ratio > 2 * RATIO_THAT_READS:
        yield (
            f"A typical picture has one side {ratio:.0f} times as long as the other, and this model stretches it. "
            f"It reads much better with --set model.picture_ratio={RATIO_THAT_READS}, which pads pictures with white. "
            "Other programs that run the model must then pad them too."
        )


def distinct_pictures(corpus: Corpus) -> list[Picture]:
    return list({picture.key: picture for picture in corpus.tally.pictures}.values())


def _mean_tokens(pictures: Sequence[Picture], model_spec: ModelSpec) -> float:
    vocabulary = model_spec.vocabulary
    assert isinstance(vocabulary, PictureVocabulary)
    return fmean(vocabulary.layout(each).tokens for each in pictures[:: -(-len(pictures) // SIZES_LOOKED_AT)])


def tower_seconds(recipe: Recipe, pictures: Sequence[Picture], model_spec: ModelSpec) -> float:
    """By the kind of processor, so that a busy day does not change what is chosen by it."""
    assert model_spec.vision is not None
    skeleton = build_skeleton(model_spec)
    weights = sum(each.numel() for name in tower_names(skeleton) for each in skeleton.get_submodule(name).parameters())
    patches = len(pictures) * _mean_tokens(pictures, model_spec) * model_spec.vision.patches_per_token
    return float(2 * weights * patches / rate_of_machine(find_device(recipe.runtime.device)))


def has_time_for_tower(recipe: Recipe, pictures: Sequence[Picture], model_spec: ModelSpec) -> bool:
    return not recipe.minutes or tower_seconds(recipe, pictures, model_spec) <= TOWER_SHARE * 60 * recipe.minutes


def fitting_size(recipe: Recipe, pictures: Sequence[Picture], model_spec: ModelSpec) -> int:
    """The smallest that shows a typical picture nearly whole, or else the largest that there is time for."""
    assert model_spec.vision is not None
    sizes, edge = model_spec.vision.sizes, median(max(picture.size) for picture in pictures)
    if not recipe.minutes and find_device(recipe.runtime.device).type == "cpu":
        sizes = sizes[:2]  # The larger ones take a CPU many seconds a picture.
    wanted = next((size for size in sizes if edge <= SHRINKING_UNSEEN * size), sizes[-1])
    larger = [size for size in reversed(sizes[1:]) if size <= wanted]
    return next((x for x in larger if has_time_for_tower(recipe, pictures, model_spec.with_picture_size(x))), sizes[0])


def summarize_pictures(corpus: Corpus, model_spec: ModelSpec, number_bytes: int) -> PicturesSummary:
    pictures = distinct_pictures(corpus)
    tokens = _mean_tokens(pictures, model_spec)
    layers = 1 + len(getattr(model_spec.config.vision_config, "deepstack_visual_indexes", ()))
    return {
        "count": len(pictures),
        "size": model_spec.source.picture_size,
        "tokens": round(tokens),
        "cache_bytes": round(len(pictures) * tokens * layers * model_spec.width * number_bytes),
    }
