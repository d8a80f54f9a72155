"""Checking a teacher against its student, and turning it into an objective."""

import gc
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

import torch

from luthier.data.example import Example
from luthier.data.feed import Cursor
from luthier.display import file_size, program, quoted_path, short_path
from luthier.errors import InputError
from luthier.kernels.hardware import DTYPES
from luthier.model.blueprint import Blueprint, read_blueprint
from luthier.model.loading import build_frozen, build_skeleton
from luthier.model.memory import frozen_bytes
from luthier.model.narrow_weights import can_stay_narrow, narrow_bytes
from luthier.model.origin import trained_quantization
from luthier.model.probe import choose_fast_paths
from luthier.model.root import Model
from luthier.model.world import World
from luthier.objectives.distill import Distillation
from luthier.objectives.teacher_cache import CACHE_VERSION, TeacherCache
from luthier.recipe.schema import BaseModelSpec, Quantization, Runtime, Teacher
from luthier.runs.run import Run
from luthier.storage import cache_folder, digest

if TYPE_CHECKING:
    from luthier.training.plan import Plan

EXAMPLES_PER_SEGMENT = 64


def read_teacher(settings: Teacher, student: Blueprint, used_tokens: Sequence[int], longest: int) -> Blueprint:
    teacher = read_blueprint(
        BaseModelSpec(name=settings.name, revision=settings.revision, trust_remote_code=settings.trust_remote_code)
    )
    ours, theirs = (
        {token: text for text, token in each.vocabulary.tokenizer.get_vocab().items()} for each in (student, teacher)
    )
    # Tokens that only one of them has do no harm, unless the data uses them.
    different = [token for token in ours.keys() & theirs.keys() if ours[token] != theirs[token]]
    different += [
        token for token in used_tokens if token >= teacher.vocabulary.size or (token in ours and token not in theirs)
    ]
    if different:
        first = min(different)
        raise InputError(
            f"--teacher {short_path(settings.name)}: has other tokens than the student. Token {first} is "
            f"{ours.get(first)!r} for the student and "
            f"{repr(theirs[first]) if first in theirs else 'unknown'} for the teacher.\n"
            "Pick a teacher with the student's tokenizer, or train on its answers instead: "
            f"{program()} generate {quoted_path(settings.name)} PROMPTS --out answers.jsonl"
        )
    if teacher.context and not teacher.ropes and longest > teacher.context:
        raise InputError(
            f"--teacher {settings.name}: has only {teacher.context:,} positions. Lower --max-length to that."
        )
    return teacher


def teacher_quantization(settings: Teacher, teacher: Blueprint) -> Quantization | None:
    return settings.quantization or trained_quantization(teacher.spec.start_from)


def teacher_bytes(settings: Teacher, teacher: Blueprint, runtime: Runtime) -> float:
    skeleton, quantization = build_skeleton(teacher).requires_grad_(False), teacher_quantization(settings, teacher)
    if can_stay_narrow(teacher, runtime, quantization):
        return narrow_bytes(skeleton)
    return frozen_bytes(skeleton, DTYPES[runtime.precision].itemsize, quantization)


def _load(plan: "Plan", world: World, run: Run) -> Model:
    assert plan.teacher and plan.recipe.teacher
    run.emit("phase", name="Loading the teacher")
    quantization = teacher_quantization(plan.recipe.teacher, plan.teacher)
    model = build_frozen(plan.teacher, plan.recipe.runtime, world.device, quantization, generates=False)
    for notice in choose_fast_paths(model, plan.corpus.longest):
        run.emit("notice", text=f"Teacher: {notice}")
    return model


def _groups(plan: "Plan") -> Iterator[list[Example]]:
    """Everything that the stage will score, in groups that are the same on every attempt."""
    corpus, batch_size = plan.corpus, plan.recipe.training.batch_size or 1
    steps = islice(corpus.feed.steps(batch_size, Cursor()), plan.steps)
    trained = (example for examples, cursor in steps for example in examples)
    examples = chain(corpus.held_out, trained if plan.recipe.data.mixed else islice(trained, corpus.per_epoch))
    while group := list(islice(examples, EXAMPLES_PER_SEGMENT)):
        yield group


def _filled_cache(
    plan: "Plan", world: World, run: Run, shared_tokens: int, check_stop: Callable[[], None]
) -> TeacherCache:
    settings, blueprint = plan.recipe.teacher, plan.teacher
    assert settings and settings.cache_top_k and blueprint
    quantization = teacher_quantization(settings, blueprint)
    key = [
        blueprint.fingerprint(),
        blueprint.spec.config,
        quantization and quantization.model_dump(),
        plan.recipe.runtime.precision,
    ]
    folder = (
        cache_folder("teachers")
        / f"v{CACHE_VERSION}-{digest([*key, settings.temperature, settings.cache_top_k, shared_tokens])}"
    )
    cache, model = TeacherCache(folder, settings.cache_top_k, shared_tokens, settings.temperature), None
    if cache.damaged:
        run.emit("notice", text="Part of the teacher's cache was damaged, and is computed again.")
    local_rank, local_size = world.local  # Each machine has a cache of its own.
    for number, group in enumerate(_groups(plan)):
        if number % local_size == local_rank and (lacking := cache.lacking(group)):
            model = model or _load(plan, world, run)
            run.emit("phase", name=f"Caching the teacher: {number * EXAMPLES_PER_SEGMENT:,} examples done")
            cache.add(model, lacking)
        check_stop()
    del model
    gc.collect()
    torch.cuda.empty_cache()
    world.wait()
    cache.refresh()
    mass = tokens = 0.0
    for group in _groups(plan):
        mass, tokens = mass + cache.covered_mass(group), tokens + sum(len(example.trained) for example in group)
    size = sum(path.stat().st_size for path in folder.glob("[!.]*"))
    run.emit("teacher_cache", covered_mass=mass / tokens, tokens=int(tokens), bytes=size, path=str(folder))
    run.emit(
        "notice",
        text=f"The teacher's top {cache.top_k} tokens hold {mass / tokens:.1%} of its probability at temperature "
        f"{settings.temperature:g}; the others count as one. Its cache ({file_size(size)}) is in {folder}.",
    )
    return cache


def distillation(plan: "Plan", world: World, run: Run, check_stop: Callable[[], None]) -> Distillation:
    settings = plan.recipe.teacher
    assert settings and plan.teacher
    shared_tokens = min(plan.blueprint.vocabulary.size, plan.teacher.vocabulary.size)
    teacher = (
        _filled_cache(plan, world, run, shared_tokens, check_stop) if settings.cache_top_k else _load(plan, world, run)
    )
    return Distillation(settings, teacher, shared_tokens)


def share_packs(student: Model, teacher: Model) -> None:
    """Both read the same packs, so the packs follow the stricter of the two."""
    tree = student.paths.tree and teacher.paths.tree
    for model in (student, teacher):
        model.use(model.paths._replace(tree=tree))
    student.alone_above = min(filter(None, (student.alone_above, teacher.alone_above)), default=None)
