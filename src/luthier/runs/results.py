"""Results as they are shown and stored: `result.json`, `run.json`, and what `eval`, `export` and `generate` return."""

from typing import Any, NotRequired, TypedDict

METRICS = (
    ("loss", "Loss", "{:.3f}"),
    ("perplexity", "Perplexity", "{:,.2f}"),
    ("token_accuracy", "Token accuracy", "{:.1%}"),
    ("exact_match", "Exact match", "{:.1%}"),
    ("answer_match", "Generated answers right", "{:.1%}"),
)
"""The scores of every objective, each with its label and format."""
SHARES = ("accuracy", "agreement")
"""An objective's own score is shown under its key's words, and as a percentage if that ends in one of these."""


class ScoreSummary(TypedDict):
    """A model's scores on some examples. An objective adds its own."""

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


class Mistakes(TypedDict, total=False):
    labels: LabelSummary
    worst: list[WorstExample]


class EvaluationReport(ScoreSummary, Mistakes):
    base: NotRequired[ScoreSummary]
    data: str
    warnings: list[str]


class SampleAnswer(TypedDict):
    prompt: str
    expected: str
    answer: str


class StageOutcome(Mistakes):
    steps: int
    kept_step: int
    after: ScoreSummary | None
    samples: NotRequired[list[SampleAnswer]]
    known_labels: NotRequired[list[str]]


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
    stages: list[StageOutcome]


class Ending(TypedDict, total=False):
    signal: int | None
    error: str
    bad_input: bool
    export_errors: list[str]


class Result(Ending):
    status: str
    steps: int
    before: ScoreSummary | None
    after: ScoreSummary | None
    samples: list[dict[str, str]]
    labels: LabelSummary | None
    worst: list[WorstExample]
    stages: list[StageOutcome]
    checkpoints: list[str]
    provenance: Provenance | None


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
    quant: str
    bytes: int
    weight_error: float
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


class AnswerFile(TypedDict):
    out: str
    rows: int
    resumed_at: int
    cut_off: int
    warnings: list[str]
