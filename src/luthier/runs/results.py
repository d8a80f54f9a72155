"""Results as they are shown and stored: `result.json`, `run.json`, and what `eval`, `export` and `generate` return."""

from typing import Any, Literal, NotRequired, TypedDict


class ScoreSummary(TypedDict):
    """A model's scores on some examples. An objective adds its own. Rewards and encoders leave some out."""

    examples: int
    loss: float
    perplexity: float
    token_accuracy: float
    exact_match: float
    exact_match_interval: list[float]
    answer_match: NotRequired[float]
    answer_match_interval: NotRequired[list[float]]


class LabelSummary(TypedDict):
    count: int
    majority: str
    majority_baseline: float
    invalid: float
    confused: list[list[str | int]]
    """The expected label, the one answered, and how often."""


class WorstExample(TypedDict):
    prompt: str
    expected: str
    answer: NotRequired[str]
    loss: float
    thumbnails: NotRequired[list[str]]


Outcome = Literal["better", "unclear", "worse", "broken"]


class LabelScore(TypedDict):
    label: str
    rows: int
    precision: float
    recall: float
    f1: float


class Acceptable(TypedDict):
    """The rows whose confidence is at least the threshold have this accuracy, and are this share of all."""

    accuracy: float
    threshold: float | None
    share: float


class TaskScore(TypedDict, total=False):
    """Each task adds the figures of its `details`."""

    kind: str
    metric: str
    rows: int
    before: float | None
    after: float
    interval: list[float]
    near_duplicates: int
    per_label: list[LabelScore]
    calibration_error: float
    acceptable: list[Acceptable]
    at_run_thresholds: list[dict[str, Any]]
    """From `eval` on a file: the run's own `acceptable`, with the share and the accuracy that are `found` here."""
    by_threshold: list[list[float]]
    """A confidence, the share of rows that have at least that, and their accuracy."""
    points: list[list[float]]
    """Of a regression: some rows' expected and given number."""
    folds: int
    """If the score is by cross-validation."""


class ParentScore(TaskScore):
    """On the held-out rows of the run that this one started from."""

    change: list[float]
    """The paired interval of after less before."""
    were_known: NotRequired[bool]
    """Whether they are those that it had right in cross-validation, and was then trained on."""


class Baseline(TypedDict):
    name: str
    score: float
    lead: list[float]
    """The paired interval of the model's score less this one."""


class Retention(TypedDict):
    metric: str
    score: float
    samples: list[dict[str, str]]


class Finding(TypedDict):
    code: str
    text: str
    """What was found. It quotes no row and no answer, so it can be published."""


class Verdict(TypedDict):
    outcome: Outcome
    reasons: list[str]
    """Each finding, with any example and advice."""
    findings: NotRequired[list[Finding]]


class Assessment(TypedDict, total=False):
    task: TaskScore
    baselines: list[Baseline]
    labels: LabelSummary | None
    parent: ParentScore
    retention: Retention
    verdict: Verdict


class ComparedRun(TypedDict):
    run: str
    score: float
    interval: list[float]
    is_behind: bool
    """Whether the best beats it beyond the paired interval."""


class Comparison(TypedDict):
    task: TaskScore
    runs: list[ComparedRun]
    best: str
    conclusions: list[str]
    settings: dict[str, list[Any]]
    """Those that differ, with each run's value."""
    warnings: list[str]


class EvaluationReport(ScoreSummary, Assessment):
    worst: NotRequired[list[WorstExample]]
    passed: NotRequired[bool]
    """With `fail_under`."""
    failed_since: NotRequired[str]
    base: NotRequired[ScoreSummary]
    trained_rows: NotRequired[int]
    """Those that the model was trained on. The loss and the exact match count them, and the task's score does not."""
    data: str
    warnings: list[str]


class SampleAnswer(TypedDict):
    prompt: str
    expected: str
    answer: str


class StageOutcome(TypedDict):
    worst: NotRequired[list[WorstExample]]
    labels: NotRequired[LabelSummary]
    steps: int
    kept_step: int
    after: ScoreSummary | None
    samples: NotRequired[list[SampleAnswer]]


class Provenance(TypedDict):
    base: dict[str, Any]
    data: list[dict[str, Any]]
    versions: dict[str, str]
    host: dict[str, str]
    parent_run: str | None


class Identity(TypedDict):
    """What a stage's result depends on."""

    settings: dict[str, Any]
    data: str
    """Beside this, the fingerprints of the "base model" and of each model that the objective reads."""


class TrialScores(TypedDict):
    score: float
    """What is maximised: the mean probability of the right answer, or for free text minus the loss."""
    loss: float
    exact_match: float


class Trial(TypedDict):
    number: int
    """The first has the defaults."""
    settings: dict[str, Any]
    outcome: Literal["finished", "stopped early", "diverged"]
    steps: int
    seconds: float
    early_score: NotRequired[float]
    scores: NotRequired[TrialScores]


class Tuning(TypedDict):
    keys: list[str]
    lora_plus: float
    share: float
    """The part of its steps that each trial takes."""
    last_run_seconds: float
    """Kept back for training with the winner's settings."""
    score: Literal["probability", "loss"]
    validation_rows: int
    trials: list[Trial]
    winner: int
    seconds: float
    """Of the budget, up to the last trial's end."""


class Record(TypedDict, total=False):
    """`run.json`, which grows as the run goes on."""

    version: int
    id: str
    created: float
    identity: list[Identity]
    provenance: Provenance
    dry: bool
    ranks: int
    threads: int
    before: ScoreSummary | None
    answers_before: list[str]
    validation_rows: int
    rows_known_to_teacher: int
    """How many of the scored rows its teacher was trained on, as far as that is known."""
    stages: list[StageOutcome]
    assessment: Assessment
    command: str
    asked: str
    """A digest of the recipe as it was given, by which `tune` knows its own run again."""
    tuning: Tuning


class Ending(TypedDict, total=False):
    signal: int | None
    error: str
    bad_input: bool
    export_errors: list[str]


class Result(Ending, Assessment):
    status: str
    steps: int
    before: ScoreSummary | None
    after: ScoreSummary | None
    samples: list[dict[str, str]]
    worst: list[WorstExample]
    stages: list[StageOutcome]
    checkpoints: list[str]
    provenance: Provenance | None
    tuning: NotRequired[Tuning]


class ExportReport(TypedDict, total=False):
    to: str
    out: str
    warnings: list[str]
    # Of a merged model:
    dtype: str
    logit_difference: float
    top_token_agreement: float
    # Of a GGUF:
    file: str
    modelfile: str
    mmproj: str
    quant: str
    bytes: int
    weight_error: float
    # Of any weights, where they could be run:
    same_answers: int
    compared_answers: int
    through_template: int
    """Of those, the ones whose prompt the export's own chat template made. The others were given as tokens."""
    on_trained_rows: bool
    """Whether the model has seen the rows that were compared, as it has after cross-validation."""
    metric: str
    score: float
    run_score: float
    """These three are there if an answer differs."""
    not_compared: str
    """Why not, where it could not be run."""
    # Of an upload:
    commit: str
    private: bool


class PredictionReport(TypedDict):
    out: str
    rows: int
    resumed_at: int
    problems: int
    cut_off: int
    prompt_columns: list[str]
    answers: str
    """What they were held to, in words."""
    seconds: float
    warnings: list[str]
    least_sure: NotRequired[list[dict[str, Any]]]
    """The first rows, if they were put in that order."""


class AnswerFile(TypedDict):
    out: str
    rows: int
    resumed_at: int
    cut_off: int
    warnings: list[str]


class Synthesis(TypedDict):
    out: str
    files: int
    passages: int
    rows: int
    dropped: dict[str, int]
    resumed_at: int
    """The passages whose reply was cached."""
    warnings: list[str]
