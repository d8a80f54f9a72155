"""The recipe as resolved: what was left open is filled in, by the rules that docs/training.md lists.

Each type here narrows one of the schema's, so code that takes it has no default to apply.
"""

import math
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import Field

from luthier.display import short_path
from luthier.errors import InputError
from luthier.migrations import earlier_task_defaults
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
BATCH_SIZE, LARGE_BATCH_SIZE, PROMPTS_A_STEP = 8, 16, 4
"""A short run learns more from more, smaller steps. A long one has steps enough, and shares more in larger ones."""
MANY_EXAMPLES, FEWEST_STEPS_PER_EPOCH = 10_000, 16
LR_TIMES_WIDTH = 0.6
ON_POLICY_LR_SHARE = 0.2
"""At the supervised rates a student's own answers go astray."""
STEPS_PER_WARMUP_STEP = 20
REPLAY = 0.1
RowType = Literal["demonstrations", "pairs", "thumbs", "prompts"]
"""What an objective reads. One that takes thumbs takes pairs too."""
Narrow = TypeVar("Narrow", bound=Section)


class TaskDefaults(NamedTuple):
    """How one kind of answer is trained."""

    wanted_steps: int
    most_epochs: int
    epochs_given_time: int
    """The most that `minutes` is spent on."""
    lora_plus: float = 1.0
    lr_share: float = 1.0
    """With LoRA+, the A matrices' part of the plain learning rate."""
    prompt_noise: float = 0.0
    teacher_temperature: float = 1.0


TASK_DEFAULTS = {
    "labels": TaskDefaults(1800, 8, epochs_given_time=10, lora_plus=32, lr_share=0.35),
    "json": TaskDefaults(450, 5, epochs_given_time=5, lora_plus=16, lr_share=0.35),
    "text": TaskDefaults(150, 5, epochs_given_time=2),
}
WITHOUT_DEMONSTRATIONS = TaskDefaults(60, 3, epochs_given_time=2)


class ObjectiveSpec(NamedTuple):
    """What is known of an objective before there is any data or model."""

    row_type: RowType = "demonstrations"
    loss_keys: tuple[str, ...] = ()
    """The settings of `loss` that it reads."""
    lr_share: float = 1.0
    """Of the supervised learning rate."""
    beta: float = 0.0
    supervised: float = 0.0
    reference_share: float = 0.0
    """What scoring the starting weights takes, as a share of a step's time. 0 if it has no such reference."""


SUPERVISED = ObjectiveSpec()


class ResolvedData(Data):
    max_length: int
    text_length: int
    row_type: RowType = Field(default="demonstrations", exclude=True)
    known_tags: tuple[str, ...] = Field(default=(), exclude=True)
    """Those that the model has learnt already, by which even a few rows are recognised as tags."""
    known_labels: tuple[str, ...] = Field(default=(), exclude=True)
    known_size: float = Field(default=0.0, exclude=True)
    """Of the numbers that the model has learnt. It tells what 1.500 means in a file that does not."""
    tools: tuple[dict[str, Any], ...] | None = Field(default=None, exclude=True)
    """The definitions of the tools that can be run, if the run has tools or an environment."""
    has_environment: bool = Field(default=False, exclude=True)

    @property
    def are_episodes(self) -> bool:
        return self.row_type == "prompts" and self.tools is not None

    @property
    def is_feedback(self) -> bool:
        return self.row_type in ("pairs", "thumbs")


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
    precision: Literal["fp32", "bf16", "fp16", "int8"]
    matmul: Literal["luthier", "default", "onednn"]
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


def resolve_data(data: Data, context: int | None) -> ResolvedData:
    """Fill in the length limits. `context` is the number of positions that the model has."""
    max_length = data.max_length or min(context or MAX_LENGTH, MAX_LENGTH)
    text_length = min(data.text_length or data.max_length or TEXT_LENGTH, max_length)
    return narrowed(data, ResolvedData, max_length=max_length, text_length=text_length)


def _batch_size(per_epoch: int | None) -> int:
    if per_epoch is None or per_epoch >= MANY_EXAMPLES:
        return LARGE_BATCH_SIZE
    return min(BATCH_SIZE, max(2, per_epoch // FEWEST_STEPS_PER_EPOCH))


def _is_on_policy(recipe: Recipe) -> bool:
    return bool(recipe.teacher and recipe.teacher.on_policy)


def _lora_plus(recipe: Recipe, usual: TaskDefaults) -> float:
    """The default was found for one size of update. Whoever sets what changes that size gets plain LoRA."""
    if recipe.optimizer.lora_plus:
        return recipe.optimizer.lora_plus
    lora = recipe.lora
    is_rescaled = lora.alpha not in (None, 2 * lora.rank) or lora.rank > Lora().rank or lora.rslora or lora.options
    is_plain = recipe.method == "full" or recipe.optimizer.lr is not None or is_rescaled or lora.loftq
    return 1.0 if is_plain or _is_on_policy(recipe) else usual.lora_plus


def _optimizer(recipe: Recipe, usual: TaskDefaults, objective: ObjectiveSpec, width: int) -> ResolvedOptimizer:
    lr, lora_plus = recipe.optimizer.lr, _lora_plus(recipe, usual)
    if lr is None:
        share = 0.1 if recipe.method == "full" else usual.lr_share if lora_plus > 1 else 1.0
        share *= ON_POLICY_LR_SHARE if _is_on_policy(recipe) else objective.lr_share
        lr = float(f"{share * min(1e-3, max(1e-4, LR_TIMES_WIDTH / width)):.2g}")
    return narrowed(recipe.optimizer, ResolvedOptimizer, lr=lr, lora_plus=lora_plus)


def _loss(recipe: Recipe, objective: ObjectiveSpec) -> Loss:
    loss = recipe.loss
    if objective.row_type == "demonstrations":
        return loss
    if loss.beta == 0 and objective.beta:
        raise InputError("--beta", f"should be above 0 for {recipe.objective}.", key="loss.beta")
    is_set = loss.supervised is not None and "supervised" in objective.loss_keys
    supervised = loss.supervised if is_set else objective.supervised
    return narrowed(loss, ResolvedLoss, beta=loss.beta or objective.beta, supervised=supervised)


def _teacher(recipe: Recipe, temperature: float) -> Teacher | None:
    if (teacher := recipe.teacher) is None or not teacher.scores:
        return teacher
    if teacher.on_policy and teacher.alpha not in (None, 1):
        cause = "would train on the student's own answers as if they were right."
        raise InputError("--alpha with --on-policy", cause, "Leave it out.", key="teacher.alpha")
    usual = (1.0, 1.0, "reverse") if teacher.on_policy else (0.5, temperature, "forward")
    names = "alpha", "temperature", "divergence"
    open_ones = {name: value for name, value in zip(names, usual, strict=True) if getattr(teacher, name) is None}
    return narrowed(teacher, ResolvedTeacher, **open_ones)


def _prompt_noise(recipe: Recipe, usual: TaskDefaults) -> float:
    """Whoever sets the learning rate, as every other tool's config does, gets plain training.

    So does distillation, which must come out the same with a cache as without.
    """
    if recipe.training.prompt_noise is not None:
        return recipe.training.prompt_noise
    is_usual = recipe.optimizer.lr is None and recipe.objective_name == "sft" and recipe.can_thin_prompts
    return usual.prompt_noise if is_usual else 0.0


def _replay(recipe: Recipe, is_an_assistant: bool) -> float:
    """A model with tools is talked to, and a few steps on calls alone make it unable to answer a greeting.

    A classifier or a translator should not answer one. Whoever sets the learning rate gets plain training.
    """
    if recipe.training.replay is not None:
        return recipe.training.replay
    return REPLAY if is_an_assistant and recipe.optimizer.lr is None and recipe.objective_name == "sft" else 0.0


def _epochs(recipe: Recipe, usual: TaskDefaults, steps_per_epoch: int) -> int:
    epochs = min(usual.most_epochs, math.ceil(usual.wanted_steps / steps_per_epoch))
    return max(epochs, usual.epochs_given_time) if recipe.minutes and not recipe.search else epochs


def _schedule(recipe: Recipe, steps: int) -> Schedule:
    def in_steps(interval: float) -> int:
        return int(interval) if interval >= 1 else math.ceil(round(interval * steps, 6))

    warmup = steps // STEPS_PER_WARMUP_STEP if recipe.optimizer.warmup is None else in_steps(recipe.optimizer.warmup)
    intervals = recipe.checkpoints.every, recipe.eval.every, recipe.trackers.every
    return Schedule(steps, warmup, *(in_steps(each) if each else None for each in intervals))


def resolve(
    recipe: Recipe,
    data: ResolvedData,
    width: int,
    per_epoch: int | None,
    trains_like: str,
    objective: ObjectiveSpec = SUPERVISED,
    is_an_assistant: bool = False,
) -> ResolvedRecipe:
    """Fill in a stage from the model's hidden size and the groups in an epoch, which a stream may leave unknown."""
    training, usual = recipe.training, WITHOUT_DEMONSTRATIONS
    if data.row_type == "demonstrations":
        usual = TASK_DEFAULTS[trains_like]._replace(**earlier_task_defaults(recipe.defaults, trains_like))
    usual_size = PROMPTS_A_STEP if data.row_type == "prompts" else _batch_size(per_epoch)
    batch_size, steps, epochs = training.batch_size or usual_size, training.steps, None
    if steps is None:
        assert per_epoch is not None, "a stream is counted unless steps are given"
        steps_per_epoch = math.ceil(per_epoch / batch_size)
        epochs = training.epochs or _epochs(recipe, usual, steps_per_epoch)
        steps = max(1, math.ceil(round(epochs * steps_per_epoch, 6)))
    noise, replay = _prompt_noise(recipe, usual), _replay(recipe, is_an_assistant)
    chosen = {"batch_size": batch_size, "epochs": epochs, "prompt_noise": noise, "replay": replay}
    return narrowed(
        recipe,
        ResolvedRecipe,
        data=data,
        loss=_loss(recipe, objective),
        teacher=_teacher(recipe, usual.teacher_temperature),
        lora=narrowed(recipe.lora, ResolvedLora, alpha=recipe.lora.alpha or 2.0 * recipe.lora.rank),
        training=narrowed(training, ResolvedTraining, **chosen),
        optimizer=_optimizer(recipe, usual, objective, width),
        schedule=_schedule(recipe, steps),
    )
