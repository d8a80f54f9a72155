"""Checking a teacher against its student, loading it, and filling its cache."""

import gc
from collections.abc import Iterator, Sequence
from itertools import islice

from luthier.display import file_size
from luthier.hardware.devices import DTYPES, empty_cache
from luthier.model.building import build_frozen
from luthier.model.memory import frozen_bytes
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.objectives.base.objective import StageContext
from luthier.objectives.distillation.cache import CACHE_VERSION, TeacherCache
from luthier.recipe.resolved import ResolvedTeacher
from luthier.recipe.schema import BaseModelSpec, Quantization, Runtime, Teacher
from luthier.sequences.rows import Example, examples_of
from luthier.storage import cache_folder, digest
from luthier.weights.loading import build_skeleton
from luthier.weights.model_spec import ModelSpec, read_model_spec
from luthier.weights.narrow_weights import can_stay_narrow, narrow_bytes
from luthier.weights.origin import trained_quantization

EXAMPLES_PER_SEGMENT = 64


def read_teacher(settings: Teacher) -> ModelSpec:
    return read_model_spec(BaseModelSpec(**settings.model_dump(include={"name", "revision", "trust_remote_code"})))


def first_difference(teacher: ModelSpec, student: ModelSpec, used_tokens: Sequence[int]) -> str | None:
    """A sentence on the first id that means something else to the teacher, if there is one."""
    ours, theirs = (
        {token: text for text, token in each.vocabulary.tokenizer.get_vocab().items()} for each in (student, teacher)
    )
    # Tokens that only one of them has do no harm, unless the data uses them.
    different = [token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]]
    different += [
        token for token in used_tokens if token >= teacher.vocabulary.size or (token in ours and token not in theirs)
    ]
    if (first := min(different, default=None)) is None:
        return None
    other = repr(theirs[first]) if first in theirs else "unknown"
    return f"Token {first} is {ours.get(first)!r} for the student and {other} for the teacher."


def teacher_quantization(settings: Teacher, teacher: ModelSpec) -> Quantization | None:
    return settings.quantization or trained_quantization(teacher.source.start_from)


def teacher_bytes(settings: Teacher, teacher: ModelSpec, runtime: Runtime) -> float:
    skeleton, quantization = build_skeleton(teacher).requires_grad_(False), teacher_quantization(settings, teacher)
    if can_stay_narrow(teacher, runtime, quantization):
        return narrow_bytes(skeleton)
    return frozen_bytes(skeleton, DTYPES[runtime.precision].itemsize, quantization)


def load_teacher(settings: Teacher, model_spec: ModelSpec, stage: StageContext, stretch: float = 1) -> Model:
    """`stretch` is how much longer the examples may be in its tokens."""
    stage.run.begin_phase("Loading the teacher")
    quantization = teacher_quantization(settings, model_spec)
    model = build_frozen(model_spec, stage.runtime, stage.world.device, quantization, generates=False)
    for notice in choose_fast_paths(model, int(stretch * stage.corpus.longest)):
        stage.run.notify(f"Teacher: {notice}")
    return model


def _segments(stage: StageContext) -> Iterator[list[Example]]:
    """Everything that the stage will score, in segments that are the same on every attempt."""
    groups = stage.groups_to_come()
    while segment := examples_of(islice(groups, EXAMPLES_PER_SEGMENT)):
        yield segment


def _report(cache: TeacherCache, stage: StageContext) -> None:
    mass = tokens = 0.0
    for segment in _segments(stage):
        mass, tokens = mass + cache.covered_mass(segment), tokens + sum(len(example.trained) for example in segment)
    size = sum(path.stat().st_size for path in cache.folder.glob("[!.]*"))
    stage.run.emit("teacher_cache", covered_mass=mass / tokens, tokens=int(tokens), bytes=size, path=str(cache.folder))
    stage.run.notify(
        f"The teacher's top {cache.top_k} tokens hold {mass / tokens:.1%} of its probability at temperature "
        f"{cache.temperature:g}; the others count as one. Its cache ({file_size(size)}) is in {cache.folder}."
    )


def filled_cache(
    settings: ResolvedTeacher, model_spec: ModelSpec, shared_tokens: int, stage: StageContext
) -> TeacherCache:
    assert settings.cache_top_k
    quantization = teacher_quantization(settings, model_spec)
    key: list[object] = [model_spec.fingerprint(), model_spec.source.config, quantization and quantization.model_dump()]
    key += [stage.runtime.precision, settings.temperature, settings.cache_top_k, shared_tokens]
    folder = cache_folder("teachers") / f"v{CACHE_VERSION}-{digest(key)}"
    cache, model = TeacherCache(folder, settings.cache_top_k, shared_tokens, settings.temperature), None
    if cache.damaged:
        stage.run.notify("Part of the teacher's cache was damaged, and is computed again.")
    local_rank, local_size = stage.world.local  # Each machine has a cache of its own.
    for number, segment in enumerate(_segments(stage)):
        if number % local_size == local_rank and (lacking := cache.lacking(segment)):
            model = model or load_teacher(settings, model_spec, stage)
            stage.run.begin_phase(f"Caching the teacher: {number * EXAMPLES_PER_SEGMENT:,} examples done")
            cache.add(model, lacking)
        stage.check_stop()
    del model
    gc.collect()
    empty_cache(stage.world.device)
    stage.world.wait()
    cache.refresh()
    _report(cache, stage)
    return cache
