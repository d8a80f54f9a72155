"""The recipe as resolved: what was left open is filled in, by the rules that docs/training.md lists.

Each type here narrows one of the schema's, so code that takes it has no default to apply.
"""

import math
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from luthier.display import short_path
from luthier.errors import InputError
from luthier.recipe.editions import FOR_FEEDBACK, Edition, Kind, Regimen
from luthier.recipe.schema import (
    Data,
    Divergence,
    Lora,
    Loss,
    Optimizer,
    Recipe,
    Runtime,
    Section,
    Source,
    Teacher,
    Training,
)

MAX_LENGTH, TEXT_LENGTH = 4096, 1024
FEWEST_HELD_OUT_WITHIN_TOKENS, PROMPTS_A_STEP = 8, 4
REPLAY = 0.1
Feedback = Literal["pairs", "thumbs"]
"""What an objective reads in place of answers to imitate. One that takes thumbs takes pairs too."""
Narrow = TypeVar("Narrow", bound=Section)


class ResolvedData(Data):
    max_length: int
    text_length: int
    group_size: int = Field(default=1, exclude=True)
    """The examples that the objective needs from each row. With 1, a row may give any number."""
    feedback: Feedback | None = Field(default=None, exclude=True)
    is_asked: bool = Field(default=False, exclude=True)
    """Whether rows are prompts for the model to answer."""


class ResolvedLoss(Loss):
    beta: float
    supervised: float


class ResolvedTeacher(Teacher):
    alpha: float
    temperature: float
    divergence: Divergence

    @property
    def summary(self) -> str:
        divergence = {"forward": "forward KL", "reverse": "reverse KL", "js": "Jensen-Shannon"}[self.divergence]
        share = "on the student's own answers" if self.on_policy else f"alpha {self.alpha:g}"
        return f"{short_path(self.name)}, {divergence}, {share}, temperature {self.temperature:g}"


class TaughtSource(Source):
    """A teacher's answers, which are read as the chats that they are, whatever the settings of the data."""


class ResolvedLora(Lora):
    alpha: float


class ResolvedTraining(Training):
    batch_size: int
    prompt_noise: float
    replay: float


class ResolvedOptimizer(Optimizer):
    lr: float
    lora_plus: float


class ResolvedRuntime(Runtime):
    precision: Literal["fp32", "bf16", "fp16"]
    matmul: Literal["default", "onednn"]
    pack_tokens: int
    activation_checkpointing: bool


class Schedule(NamedTuple):
    """A stage's length and intervals, in optimizer steps. `None` is never."""

    steps: int
    warmup: int
    save_every: int | None
    eval_every: int | None
    log_every: int | None = None


class ResolvedRecipe(Recipe):
    """One stage. Its runtime depends on the hardware, and is resolved apart."""

    data: ResolvedData
    lora: ResolvedLora
    training: ResolvedTraining
    optimizer: ResolvedOptimizer
    schedule: Schedule = Field(exclude=True)


def narrowed(section: Section, kind: type[Narrow], **values: Any) -> Narrow:
    """The section as the narrower `kind`, with the values that this needs."""
    return kind.model_construct(section.model_fields_set, **dict(section) | values)


def resolve_data(data: Data, context: int | None, group_size: int = 1) -> ResolvedData:
    """Fill in the length limits. `context` is the number of positions that the model has."""
    max_length = data.max_length or min(context or MAX_LENGTH, MAX_LENGTH)
    text_length = min(data.text_length or data.max_length or TEXT_LENGTH, max_length)
    return narrowed(data, ResolvedData, max_length=max_length, text_length=text_length, group_size=group_size)


def rows_to_hold_out(rows: int, tokens: int, rules: Edition) -> int:
    """How many of `rows` rows with `tokens` tokens are held out when the recipe does not say."""
    affordable = max(FEWEST_HELD_OUT_WITHIN_TOKENS, rules.held_out_tokens * rows // max(tokens, 1))
    return min(rules.held_out_rows, rows // 10, affordable)


def _batch_size(per_epoch: int | None, rules: Edition) -> int:
    if per_epoch is None or per_epoch >= rules.many_examples:
        return rules.large_batch_size
    return min(rules.batch_size, max(2, per_epoch // rules.fewest_steps_per_epoch))


def _is_on_policy(recipe: Recipe) -> bool:
    """At the supervised rates a student's own answers go astray, so it gets GRPO's."""
    return bool(recipe.teacher and recipe.teacher.on_policy)


def _lora_plus(recipe: Recipe, regimen: Regimen) -> float:
    """The default was found for one size of update. Whoever sets what changes that size gets plain LoRA."""
    if recipe.optimizer.lora_plus:
        return recipe.optimizer.lora_plus
    lora, usual = recipe.lora, Lora()
    is_rescaled = lora.alpha not in (None, 2 * lora.rank) or lora.rank > usual.rank or lora.rslora or lora.options
    is_plain = recipe.method == "full" or recipe.optimizer.lr is not None or is_rescaled or lora.loftq
    return 1.0 if is_plain or _is_on_policy(recipe) else regimen.lora_plus


def _optimizer(recipe: Recipe, regimen: Regimen, width: int) -> ResolvedOptimizer:
    lr, lora_plus = recipe.optimizer.lr, _lora_plus(recipe, regimen)
    if lr is None:
        share = 0.1 if recipe.method == "full" else regimen.lr_share if lora_plus > 1 else 1.0
        if preferring := recipe.edition.preferences.get("grpo" if _is_on_policy(recipe) else recipe.objective):
            share *= preferring.lr_share
        lr = float(f"{share * min(1e-3, max(1e-4, recipe.edition.lr_times_width / width)):.2g}")
    return narrowed(recipe.optimizer, ResolvedOptimizer, lr=lr, lora_plus=lora_plus)


def _loss(recipe: Recipe) -> Loss:
    loss = recipe.loss
    if (usual := recipe.edition.preferences.get(recipe.objective)) is None:
        return loss
    if loss.beta == 0 and usual.beta:
        raise InputError("--beta", f"should be above 0 for {recipe.objective}.", key="loss.beta")
    supervised = usual.supervised if loss.supervised is None or recipe.objective == "kto" else loss.supervised
    return narrowed(loss, ResolvedLoss, beta=loss.beta or usual.beta, supervised=supervised)


def _teacher(recipe: Recipe) -> Teacher | None:
    if (teacher := recipe.teacher) is None or not teacher.scores:
        return teacher
    if teacher.on_policy and teacher.alpha not in (None, 1):
        cause = "would train on the student's own answers as if they were right."
        raise InputError("--alpha with --on-policy", cause, "Leave it out.", key="teacher.alpha")
    usual = (1.0, 1.0, "reverse") if teacher.on_policy else (0.5, recipe.edition.teacher_temperature, "forward")
    names = "alpha", "temperature", "divergence"
    open_ones = {name: value for name, value in zip(names, usual, strict=True) if getattr(teacher, name) is None}
    return narrowed(teacher, ResolvedTeacher, **open_ones)


def _prompt_noise(recipe: Recipe, regimen: Regimen) -> float:
    """Whoever sets the learning rate, as every other tool's config does, gets plain training.

    So does distillation, which must come out the same with a cache as without.
    """
    if recipe.training.prompt_noise is not None:
        return recipe.training.prompt_noise
    is_usual = recipe.optimizer.lr is None and recipe.objective_name == "sft" and recipe.can_thin_prompts
    return regimen.prompt_noise if is_usual else 0.0


def _replay(recipe: Recipe, is_an_assistant: bool) -> float:
    """A model with tools is talked to, and a few steps on calls alone make it unable to answer a greeting.

    A classifier or a translator should not answer one. Whoever sets the learning rate gets plain training.
    """
    if recipe.training.replay is not None:
        return recipe.training.replay
    return REPLAY if is_an_assistant and recipe.optimizer.lr is None and recipe.objective_name == "sft" else 0.0


def _epochs(recipe: Recipe, regimen: Regimen, steps_per_epoch: int) -> int:
    usual = min(regimen.most_epochs, math.ceil(regimen.wanted_steps / steps_per_epoch))
    return max(usual, regimen.epochs_given_time) if recipe.minutes and not recipe.search else usual


def _schedule(recipe: Recipe, steps: int) -> Schedule:
    def in_steps(interval: float) -> int:
        return int(interval) if interval >= 1 else math.ceil(round(interval * steps, 6))

    warmup, save_every, eval_every = recipe.optimizer.warmup, recipe.checkpoints.every, recipe.eval.every
    return Schedule(
        steps,
        steps // recipe.edition.steps_per_warmup_step if warmup is None else in_steps(warmup),
        in_steps(save_every) if save_every else None,
        in_steps(eval_every) if eval_every else None,
        in_steps(recipe.trackers.every) if recipe.trackers.every else None,
    )


def resolve(
    recipe: Recipe, data: ResolvedData, width: int, per_epoch: int | None, kind: Kind, *, is_an_assistant: bool = False
) -> ResolvedRecipe:
    """Fill in a stage from the model's hidden size and the groups in an epoch, which a stream may leave unknown."""
    training, rules = recipe.training, recipe.edition
    regimen = FOR_FEEDBACK if data.feedback or data.is_asked else rules.regimens[kind]
    usual_size = PROMPTS_A_STEP if data.is_asked else _batch_size(per_epoch, rules)
    batch_size, steps, epochs = training.batch_size or usual_size, training.steps, None
    if steps is None:
        assert per_epoch is not None, "a stream is counted unless steps are given"
        steps_per_epoch = math.ceil(per_epoch / batch_size)
        epochs = training.epochs or _epochs(recipe, regimen, steps_per_epoch)
        steps = max(1, math.ceil(round(epochs * steps_per_epoch, 6)))
    noise, replay = _prompt_noise(recipe, regimen), _replay(recipe, is_an_assistant)
    return narrowed(
        recipe,
        ResolvedRecipe,
        data=data,
        loss=_loss(recipe),
        teacher=_teacher(recipe),
        lora=narrowed(recipe.lora, ResolvedLora, alpha=recipe.lora.alpha or 2.0 * recipe.lora.rank),
        training=narrowed(
            training, ResolvedTraining, batch_size=batch_size, epochs=epochs, prompt_noise=noise, replay=replay
        ),
        optimizer=_optimizer(recipe, regimen, width),
        schedule=_schedule(recipe, steps),
    )
