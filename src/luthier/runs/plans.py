"""A plan as it is shown and stored: what `inspect --json` prints, and a `plan` event holds.

These records, and those of results and events, are typed dicts. They are JSON for most of their life: other processes
and later releases read them back, and the verbs return them as they are.
"""

from typing import NotRequired, TypedDict


class PreviewSpan(TypedDict):
    text: str
    trained: bool


class PreviewPicture(TypedDict):
    name: str
    width: int
    height: int
    tokens: int
    thumbnail: str
    """A data URL."""


class Preview(TypedDict):
    tokens: list[int]
    weights: list[float]
    text: str
    trained: str
    spans: list[PreviewSpan]
    pictures: NotRequired[list[PreviewPicture]]
    held_out: NotRequired[bool]
    side: NotRequired[str]
    """Of feedback: chosen, rejected, good or bad."""
    expected: NotRequired[str | None]
    """Only a prompt that the model is to answer has this."""


class FeedbackSummary(TypedDict):
    pairs: int
    good: int
    bad: int
    """These two count single answers."""
    repeated: int
    contradictory: int
    chosen_is_longer: float | None
    """A share of the pairs, in which equal lengths count half."""


class DataSummary(TypedDict):
    format: str
    columns: list[str]
    """For people: how each file is read."""
    prompt_columns: list[str]
    answer_column: str | None
    """These two are of the first file, if it is read as prompts and answers."""
    rows: int
    examples: int
    dropped: dict[str, int]
    truncated: int
    tokens: int
    trained_tokens: int
    lengths: dict[str, int]
    duplicates: int
    held_out: int
    counts_held_out: NotRequired[bool]
    """Whether those rows are among the examples, and not from a file of their own."""
    eval_overlap: int
    prefix_saving: float
    warnings: list[str]
    preview: list[Preview]
    feedback: NotRequired[FeedbackSummary]


class HardwareSummary(TypedDict, total=False):
    """The part of a plan that depends on the machine. `inspect` leaves it out."""

    device: str
    device_name: str
    ranks: int
    sharded: bool
    precision: str
    trainable_parameters: int
    parameters: int
    memory_estimate_bytes: int
    memory_limit_bytes: int
    pack_tokens: int
    activation_checkpointing: bool


class PlannedTask(TypedDict, total=False):
    kind: str
    description: str
    metric: str
    rows: int
    margin_of_error: float
    """These two are there if rows are held out."""
    folds: int
    """With cross-validation."""


class PlannedEncoder(TypedDict):
    layers: int
    tuned_layers: int
    frozen_top: NotRequired[int]
    reason: str | None
    """Why it was chosen, unless it was named."""


class PicturesSummary(TypedDict):
    count: int
    size: int | None
    """The longest edge at which they are shown."""
    tokens: int
    """For one picture, on average."""
    cache_bytes: int


class PlanSummary(DataSummary, HardwareSummary):
    """One stage's plan. It also describes each of the schema's `HELPER_MODELS` under its key."""

    task: PlannedTask
    data: list[str]
    model: str
    method: str
    encoder: NotRequired[PlannedEncoder]
    why_no_encoder: NotRequired[str]
    pictures: NotRequired[PicturesSummary]
    steps: int
    epochs: float | None
    batch_size: int
    lr: float
    objective: NotRequired[str]
    beta: NotRequired[float]
    sampling: NotRequired[str]
    rewards: NotRequired[str]
    tools: NotRequired[str]
    """These two are for people."""
    tip: NotRequired[str]
    log_every: NotRequired[int]
    lora_plus: NotRequired[float]
    prompt_noise: NotRequired[float]
    order: str
    minutes: NotRequired[float]
    """While it is there, `steps` is only the most that the run will take."""


class Estimate(PlanSummary):
    """What a dry run measured: of one stage, or of a whole run with its `stages`."""

    seconds: float
    seconds_per_step: float
    memory_measured_bytes: int
    stages: NotRequired[list["Estimate"]]
