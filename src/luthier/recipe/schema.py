"""The recipe: every setting of a run. `None` means "choose from the model, the data and the hardware"."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from luthier.display import short_path
from luthier.errors import InputError
from luthier.migrations import EDITION_SETTINGS
from luthier.recipe.addresses import remote_model, without_secrets
from luthier.recipe.facts import PASSED_ON, REMOTE_CODE, Fact, NeedsConsent

RECIPE_VERSION = 1
LATEST_DEFAULTS = max(EDITION_SETTINGS)
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PICTURE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SLICED_SPLIT = re.compile(r"([^\[\]]+)\[\s*(-?\d+%?)?\s*:\s*(-?\d+%?)?\s*\]")
HELPER_MODELS = ("teacher",)
"""The sections that name a model which an objective reads."""
OBJECTIVE_NAMES = tuple(sorted(each.stem for each in Path(__file__).parent.parent.glob("objectives/[a-z]*.py")))
"""Each module there is one objective. Importing them would import torch."""
REWARD_NAMES = ("exact", "number", "json", "regex", "length")
JINJA_SUFFIXES = (".jinja", ".jinja2", ".j2")


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _whole_or_fraction(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("should be a whole number, or a fraction below 1")
    return int(value) if value == int(value) else value


def _not_one(value: int) -> int:
    if value == 1:
        raise ValueError("should be 0, or at least 2")
    return value


def _with_commas(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _in_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _tab_by_name(value: Any) -> Any:
    return "\t" if value in ("tab", "\\t") else value


def _null_as_empty(value: Any) -> Any:
    return {} if value is None else value


def _valid_order(value: str) -> str:
    if value not in ("shuffle", "file") and not (value.startswith("by:") and value[3:]):
        raise ValueError("should be shuffle, file or by:FIELD")
    return value


def _valid_split(value: str) -> str:
    if "[" in value and not SLICED_SPLIT.fullmatch(value):
        raise ValueError("should be one split's name, alone or with a slice such as train[:20%] or train[100:200]")
    return value


def _valid_python_name(value: str) -> str:
    if not (found := re.fullmatch(r"(.+\.py):(\w+)", value)):
        raise ValueError("should be a Python file and a name in it, such as tools.py:search")
    return f"{Path(found[1]).expanduser().absolute()}:{found[2]}"


def _valid_metric(value: str) -> str:
    from luthier.tasks import built_in_metrics

    names = [name for name, metric in built_in_metrics().items() if metric.score_rows]
    if value.lower() in names:
        return value.lower()
    if re.fullmatch(r"judge:.+", value):
        return without_secrets(value)
    if not re.fullmatch(r".+\.py:\w+", value):
        raise ValueError(f"should be {', '.join(names)}, judge:MODEL, judge:MODEL@ADDRESS or FILE.py:FUNCTION")
    return _valid_python_name(value)


def _valid_reward(value: str) -> str:
    name, colon, argument = value.partition(":")
    match name.lower(), argument:
        case "exact" | "number" | "json" | "length", "" if not colon:
            return name.lower()
        case "length", tokens if re.fullmatch(r"[1-9]\d{0,8}", tokens):
            return f"length:{tokens}"
        case "regex", pattern if pattern:
            return f"regex:{_valid_pattern(pattern)}"
        case "judge", model if model:
            return f"judge:{without_secrets(model)}"
    if re.fullmatch(r".+\.py:\w+", value):
        return _valid_python_name(value)
    raise ValueError("should be exact, number, json, regex:PATTERN, length, length:N, judge:MODEL or FILE.py:FUNCTION")


def reaches_out(given: str | None) -> bool:
    """Whether a metric or a reward is a Python file, or a judge that is sent rows and a key."""
    name, colon, argument = (given or "").partition(":")
    return remote_model(argument) is not None if name == "judge" else bool(colon) and name not in REWARD_NAMES


def _is_remote_judge(given: str | None) -> bool:
    return bool(given and given.startswith("judge:")) and reaches_out(given)


ASKS_A_JUDGE = NeedsConsent("sends rows to {}", _is_remote_judge, only_in_training=True)
RUNS_A_FILE = NeedsConsent("runs {}", lambda x: reaches_out(x) and not _is_remote_judge(x), only_in_training=True)
LOADS_A_FILE = NeedsConsent("runs {}")
FETCHES_A_KERNEL = NeedsConsent("can fetch the code of {} from the Hub", lambda x: x not in (None, "eager", "sdpa"))


def _known_edition(value: int) -> int:
    if value not in EDITION_SETTINGS:
        raise ValueError(f"should be one of {', '.join(map(str, EDITION_SETTINGS))}")
    return value


def _known_objective(value: str) -> str:
    if value.lower() not in OBJECTIVE_NAMES:
        raise ValueError(f"should be one of {', '.join(OBJECTIVE_NAMES)}")
    return value.lower()


def _valid_pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return value


Number = Annotated[float, BeforeValidator(_not_a_switch)]
Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Count = Annotated[Whole, Field(ge=1, lt=2**53)]
Length = Annotated[Count, Field(ge=2)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Steps = Annotated[Number, Field(ge=0), AfterValidator(_whole_or_fraction)]
Name = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Character = Annotated[str, Field(pattern=r"^[^\r\n\x00]$")]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_list)]
Split = Annotated[Name, AfterValidator(_valid_split)]
PythonName = Annotated[str, AfterValidator(_valid_python_name)]
Interval = Annotated[Steps, Field(gt=0)]
ScheduleName = Literal[
    "linear",
    "cosine",
    "constant",
    "constant_with_warmup",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]
Divergence = Literal["forward", "reverse", "js"]
Searchable = Literal["optimizer.lr", "training.batch_size", "training.epochs", "training.prompt_noise"]
Format = Literal["auto", "chat", "alpaca", "prompt-answer", "preference", "text", "pasted", "pairs", "tokens"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Source(Section):
    path: Annotated[Name, Fact.INPUT]
    """A file, folder, glob or Hub data set. A plain string in place of a source means this."""
    subset: Name | None = None
    """The data set's subset, or the workbook's sheet."""
    split: Split | None = None
    """The data set's split, or a slice of it such as `train[:20%]`. Default: `train`."""
    files: Name | None = None
    """A glob that picks files inside the folder or Hub repository."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub data set."""
    weight: Annotated[Positive | None, Fact.FIXED] = None
    """This source's share of the mix. Without weights, sources are joined in order."""
    limit: Count | None = None
    """Read only this source's first this many rows."""
    columns: dict[Name, Name] = Field(default_factory=dict)
    """Use only these columns, under new names: `{instruction: my_question, output: my_answer}`."""
    turn_names: dict[Name, Name] = Field(default_factory=dict)
    """What unusual keys and speakers in turns stand for: `{who: role, customer: user}`."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @property
    def split_name(self) -> str | None:
        return self.split and self.split.partition("[")[0]

    @property
    def split_bounds(self) -> tuple[str | None, str | None] | None:
        """The two ends of the split's slice as they are written, if it has one."""
        sliced = SLICED_SPLIT.fullmatch(self.split or "")
        return (sliced[2], sliced[3]) if sliced else None


Sources = Annotated[tuple[Source, ...], BeforeValidator(_as_list)]


class Separators(Section):
    turns: Name = "\n\n"
    """Between the turns of a `text` that has `prompt_turns`."""
    examples: Name = "\n####\n"
    """Between pasted examples."""
    answer: Name = "\n/\n"
    """Between a pasted input and its output."""
    variables: Name = "\n-\n"
    """Between the variables of a pasted input."""


class Data(Section):
    sources: Annotated[Sources, Fact.SHORT_FORM] = ()
    """What to train on. `data: FILE` is short for one source."""
    subset: Name | None = None
    """The subset of every source that names none."""
    split: Split | None = None
    """The split of every training source that names none."""
    format: Format = "auto"
    """The row shape."""
    prompt: Annotated[Name | None, BeforeValidator(_with_commas)] = None
    """The prompt column: a name, a number or a dotted path. Several, separated by commas, are joined."""
    answer: Annotated[Name | None, BeforeValidator(_with_commas)] = None
    """The answer column. Several, separated by commas, are 0/1 columns of tags, or a pair's chosen and rejected."""
    task: Annotated[Name | None, BeforeValidator(_in_lower_case), Fact.FIXED] = None
    """The [task](verdict.md#tasks), such as `labels`, `tags` or `regression`. Default: detected from the answers."""
    detection: Annotated[Literal["full", "values", "names"], Fact.FIXED] = "full"
    """`names` picks columns by name alone. `values` reads them too. `full` also finds tags and written-out chats."""
    header: bool | None = None
    """Whether a table's first row names its columns. Default: judged from the rows."""
    system: Annotated[str | None, Fact.FIXED] = None
    """A system prompt for every row."""
    template: Annotated[Name | None, Fact.INPUT] = None
    """A Jinja chat template, a JSON prompt template or `alpaca`, in place of the model's chat template."""
    train_on: Annotated[Literal["answers", "last", "all"], Fact.FIXED] = "answers"
    """Train every answer, only the last one, or prompts too."""
    max_length: Annotated[Length | None, Fact.FIXED] = None
    """Most tokens in an example."""
    text_length: Annotated[Length | None, Fact.FIXED] = None
    """Tokens in a block of plain text. Default: `max_length` if you set that, else 1,024."""
    overlong: Annotated[Literal["cut", "drop", "error"], Fact.FIXED] = "cut"
    """What happens to a longer example. `cut` shortens a long prompt, or else the end. Plain text is always split."""
    pack_text: Annotated[bool, Fact.FIXED] = True
    """Count short plain-text documents in blocks of up to `text_length` tokens. Each is still read alone."""
    order: Annotated[str, AfterValidator(_valid_order), Fact.FIXED] = "shuffle"
    """`shuffle`, `file` or `by:FIELD`."""
    limit: Annotated[Count | None, Fact.FIXED] = None
    """Read only the first this many rows."""
    stream: Annotated[bool, Fact.FIXED] = False
    """Read the data while training instead of tokenizing it to disk first."""
    bad_rows: Literal["error", "skip"] = "error"
    """Stop at a row that cannot be read, or skip and count it."""
    encoding: Name | None = None
    """The text encoding of the files, such as `cp1251`."""
    delimiter: Annotated[Character | None, BeforeValidator(_tab_by_name)] = None
    """What separates a table's cells, such as `;` or `tab`. Default: judged from the rows."""
    quote: Character | Literal["none"] | None = None
    """What stands around a table's cell that holds the delimiter, or `none`. Default: judged from the rows."""
    winners: dict[Name, Annotated[tuple[JsonValue, ...], BeforeValidator(_as_list)]] = Field(default_factory=dict)
    """For each answer's column, the values of the winner's column with which it wins: `{left: [0], right: [1]}`."""
    row_weights: Annotated[bool | None, Fact.FIXED] = None
    """Whether a column called `weight` scales its row's loss. Default: yes, unless it stands among other measures."""
    separators: Separators = Separators()

    @model_validator(mode="before")
    @classmethod
    def _from_sources(cls, value: Any) -> Any:
        return {"sources": value} if isinstance(value, str | list | tuple) else value

    @model_validator(mode="after")
    def _weights_are_complete(self) -> Self:
        if len({source.weight is None for source in self.sources}) > 1:
            raise ValueError("give every source a weight, or none")
        if self.mixed and self.sort_field:
            raise ValueError("sources mixed by weight cannot also be sorted; remove the weights or the order")
        if self.stream and self.sort_field:
            raise ValueError("a stream cannot be sorted; use the order file or shuffle, or turn streaming off")
        return self

    @property
    def mixed(self) -> bool:
        return len(self.sources) > 1 and self.sources[0].weight is not None

    @property
    def weights(self) -> list[float]:
        return [source.weight or 1.0 for source in self.sources]

    @property
    def sort_field(self) -> str | None:
        return self.order[3:] if self.order.startswith("by:") else None

    @property
    def chat_template(self) -> str | None:
        return self.template if self.template and self.template.lower().endswith(JINJA_SUFFIXES) else None

    @property
    def prompt_template(self) -> str | None:
        return None if self.chat_template else self.template


class BaseModelSpec(Section):
    name: Annotated[Name, Fact.INPUT, Fact.MODEL, Fact.SHORT_FORM] = DEFAULT_MODEL
    """A Hub name or a folder. `model: NAME` is short for this. Unless it is set, some tasks get an encoder instead."""
    revision: Name | None = None
    """A branch, tag or commit on the Hub."""
    start_from: Annotated[Name | None, Fact.INPUT, Fact.MODEL] = None
    """A run, checkpoint or PEFT adapter to go on from. It brings its own base model unless `name` is set."""
    tokenizer: Annotated[Name | None, Fact.INPUT] = None
    """A tokenizer other than the model's own."""
    attention: Annotated[Name | None, FETCHES_A_KERNEL] = None
    """The Transformers attention implementation. It serves wherever prefix-tree attention does not."""
    config: Annotated[dict[str, JsonValue], Fact.FIXED, PASSED_ON] = Field(default_factory=dict)
    """Changes to the model's config, such as `rope_scaling`, applied before loading."""
    trust_remote_code: Annotated[bool, REMOTE_CODE] = False
    """Run the code that the model's repository brings."""
    add_tokens: Annotated[tuple[Name, ...], Fact.FIXED] = ()
    """Tokens to add to the vocabulary."""
    vocab_size: Annotated[Count | None, Fact.FIXED] = None
    """Grow the vocabulary to this size, for ids such as audio codes."""
    picture_size: Annotated[Annotated[int, Field(ge=32, le=4096)] | None, Fact.FIXED] = None
    """The longest edge at which [pictures](pictures.md#resolution) are shown. Default: by the pictures and the time."""
    picture_ratio: Annotated[Annotated[int, Field(ge=1, le=100)] | None, Fact.FIXED] = None
    """Pad a [thin picture](pictures.md#thin-pictures) with white, until one side is at most so many times the other."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Quantization(Section):
    bits: Literal[4, 8] = 4
    """Bits per frozen weight."""
    type: Literal["nf4", "fp4"] = "nf4"
    """The 4-bit data type."""
    double: bool = True
    """Quantize the 4-bit scales too."""


class Lora(Section):
    rank: Count = 16
    """The adapter's rank."""
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    dropout: Share = 0.0
    """Dropout on the adapter's input."""
    target_modules: Names = ()
    """The layers to adapt. Default: every linear layer but the head."""
    target_pattern: Annotated[Name, AfterValidator(_valid_pattern)] | None = None
    """In place of `target_modules`: a regular expression that a layer's whole name must match."""
    modules_to_save: Names = ()
    """Modules that are trained in full and saved with the adapter."""
    train_tokens: tuple[Annotated[Whole, Field(ge=0)] | Name, ...] = ()
    """Tokens, or their ids, whose embedding rows are trained. Added tokens always are."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which biases are trained."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank)."""
    dora: bool = False
    """Train each output's magnitude apart from its direction."""
    loftq: bool = False
    """Start the adapter so that it cancels part of the 4-bit rounding error."""
    options: Annotated[dict[str, JsonValue], PASSED_ON] = Field(default_factory=dict)
    """Any other keys of PEFT's `LoraConfig`."""

    @model_validator(mode="after")
    def _one_way_to_pick_layers(self) -> Self:
        if self.target_pattern and self.target_modules:
            raise ValueError("target_pattern replaces target_modules; keep one")
        return self


class EncoderSettings(Section):
    layers: Count | None = None
    """How many of an encoder's last layers are tuned beside its head. Default: by the data and the time."""
    frozen_top: Annotated[Whole, Field(ge=0)] | None = None
    """How many layers at the very end stay frozen, so that the tuned ones lie deeper. Default with `layers`: 0."""


class Teacher(Section):
    name: Annotated[
        Name,
        AfterValidator(without_secrets),
        Fact.INPUT,
        Fact.MODEL,
        Fact.SHORT_FORM,
        NeedsConsent("sends rows to {}", lambda name: remote_model(name) is not None, only_in_training=True),
    ]
    """A Hub name, folder, adapter, finished run or `MODEL@ADDRESS`. `teacher: NAME` is short for this."""
    unlabelled: Annotated[Name | None, Fact.INPUT] = None
    """Prompts for the teacher to answer. They are trained on beside the data, if there is any."""
    system: Annotated[str | None, Fact.FIXED] = None
    """What the teacher alone is told before each of them. Default: the data's labels, unless it has learnt some."""
    answers: Annotated[Name | None, Fact.INPUT] = None
    """Its answers to them, which a run stores here so that it repeats without asking again."""
    on_policy: Annotated[bool, Fact.FIXED] = False
    """The student writes the answers, and the teacher scores them."""
    revision: Name | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: Annotated[bool, REMOTE_CODE] = False
    """Run the code that the teacher's repository brings."""
    quantization: Annotated[Quantization | None, Fact.FIXED] = None
    """Load the teacher in 4 or 8 bits."""
    alpha: Annotated[Annotated[Number, Field(ge=0, le=1)] | None, Fact.FIXED] = None
    """The divergence's share of the loss. Cross-entropy has the rest. Default: 0.5; 1 with `on_policy`."""
    temperature: Annotated[Positive | None, Fact.FIXED] = None
    """Softens both distributions. Default: 1; 2 with `defaults: 1`."""
    divergence: Annotated[Divergence | None, Fact.FIXED] = None
    """KL(teacher || student), KL(student || teacher) or Jensen-Shannon. Default: forward; reverse with `on_policy`."""
    cache_top_k: Annotated[Count | None, Fact.FIXED] = None
    """Cache this many of the teacher's likeliest tokens on disk, and train without the teacher in memory."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if isinstance(value, dict) and "name" not in value and set(value) <= set(cls.model_fields):
            raise ValueError("only applies to distillation; name a teacher with --teacher")
        return {"name": value} if isinstance(value, str) else value

    @property
    def is_remote(self) -> bool:
        return remote_model(self.name) is not None

    @property
    def scores(self) -> bool:
        """Whether its probabilities are trained on, and not only answers that it writes."""
        return not (self.is_remote or (self.alpha == 0 and (self.unlabelled or self.answers)))

    @property
    def summary(self) -> str:
        return f"{self.name if self.is_remote else short_path(self.name)}, whose written answers are trained on"


class Loss(Section):
    beta: Annotated[Number, Field(ge=0)] | None = None
    """A higher one keeps the model nearer to its start. Default: 0.1; 2 for SimPO; 0 for GRPO, where it weighs a KL."""
    variant: Literal["sigmoid", "ipo"] = "sigmoid"
    """For DPO: its own loss, or IPO's, which stops at a finite margin."""
    label_smoothing: Annotated[Number, Field(ge=0, lt=0.5)] = 0.0
    """For DPO and SimPO: the share of pairs that are taken to be judged the wrong way round."""
    supervised: Annotated[Number, Field(ge=0)] | None = None
    """For pairs: the weight of the chosen answers' cross-entropy. Default: 1 for ORPO, else 0."""
    margin: Annotated[Number, Field(ge=0)] = 0.5
    """For SimPO: the margin to reach."""
    good_weight: Positive = 1.0
    """For KTO: the weight of a good answer."""
    bad_weight: Positive = 1.0
    """For KTO: the weight of a bad answer."""
    normalisation: Literal["tokens", "dr_grpo"] = "tokens"
    """For GRPO: divide by the rewards' spread and the step's tokens, or as Dr. GRPO does by a constant."""
    clip: tuple[Share, Positive] = (0.2, 0.2)
    """For GRPO with several `sampling.updates`: how far a token's probability may fall and rise in them."""


class Rewards(Section):
    use: Annotated[
        tuple[Annotated[str, AfterValidator(_valid_reward)], ...],
        BeforeValidator(_as_list),
        Fact.SHORT_FORM,
        Fact.FIXED,
        RUNS_A_FILE,
        ASKS_A_JUDGE,
    ] = ()
    """Built-in rewards, judges or `FILE.py:FUNCTION`. `rewards: [...]` is short for this. Default: by the answers."""
    weights: Annotated[tuple[Number, ...], BeforeValidator(_as_list), Fact.FIXED] = ()
    """One for each reward. Default: 1."""
    criteria: Annotated[Name | None, Fact.FIXED] = None
    """What a judge should look for."""
    seconds: Annotated[Positive, Field(le=86_400)] = 120.0
    """The longest that a function may take to load, or for one prompt's answers."""

    @model_validator(mode="before")
    @classmethod
    def _from_names(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str | list | tuple) else value

    @model_validator(mode="after")
    def _one_weight_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.use):
            raise ValueError(f"has {len(self.use)} to use and {len(self.weights)} weights; give one for each")
        return self


class Episodes(Section):
    tools: Annotated[tuple[PythonName, ...], BeforeValidator(_as_list), Fact.FIXED, LOADS_A_FILE] = ()
    """Functions that the model may call, each as `FILE.py:FUNCTION`."""
    environment: Annotated[PythonName | None, Fact.FIXED, LOADS_A_FILE] = None
    """`FILE.py:CLASS`, of which each episode gets an instance. Its public methods are tools."""
    max_turns: Annotated[Count, Fact.FIXED] = 8
    """The most replies in an episode."""
    seconds: Annotated[Positive, Field(le=86_400)] = 60.0
    """The longest that a tool or an environment may take to load, or for one call."""

    @property
    def are_on(self) -> bool:
        return bool(self.tools or self.environment)


class SamplingSettings(Section):
    samples: Count | None = None
    """Answers sampled for each prompt. Default: 8 for GRPO, and 1 for a teacher to score."""
    max_new_tokens: Count = 256
    """Most tokens in an answer that the model or its teacher writes."""
    temperature: Positive = 1.0
    """Answers are sampled at this temperature, and GRPO scores them at it."""
    cut_off: Literal["train", "mask"] = "train"
    """For GRPO: whether an answer that reaches `max_new_tokens` is trained on. Its reward counts either way."""
    updates: Count = 1
    """For GRPO: optimizer updates on each step's samples."""


class Training(Section):
    epochs: Positive | None = None
    """Passes over the data. May be a fraction."""
    steps: Count | None = None
    """Optimizer steps, in place of `epochs`."""
    batch_size: Count | None = None
    """Examples, pairs or prompts to sample for, per optimizer step, over all devices."""
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    """Fixes the data order, the adapter's start and dropout."""
    neftune_alpha: Annotated[Number, Field(ge=0)] = 0.0
    """The strength of NEFTune's noise on the embeddings."""
    prompt_noise: Annotated[Number, Field(ge=0, le=0.5)] | None = None
    """The chance that a token of a prompt is left out, anew in each epoch after the first. Default: 0."""
    replay: Annotated[Number, Field(ge=0, le=0.9)] | None = None
    """The share of examples that are the model's own answers to general prompts. Default: 0.1 beside tool calls."""


class Galore(Section):
    rank: Count = 128
    """The rank that gradients are projected to."""
    update_gap: Count = 200
    """Steps between new projections."""
    scale: Positive = 0.25
    """Multiplies the projected update."""


class Optimizer(Section):
    name: Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "adafactor", "galore", "galore_8bit"] = "adamw"
    """The optimizer."""
    lr: Annotated[Number, Field(ge=0)] | None = None
    """The peak learning rate."""
    lora_plus: Positive | None = None
    """LoRA+: the adapter's B matrices learn at this multiple of `lr`. Default: by the data; 1 if you set `lr`."""
    schedule: ScheduleName = "linear"
    """A Transformers learning-rate schedule."""
    schedule_options: Annotated[dict[str, JsonValue], BeforeValidator(_null_as_empty)] = Field(default_factory=dict)
    """The schedule's own arguments, such as `min_lr_rate`. In a stage, `{}` clears them all, and `null` one."""
    warmup: Steps | None = None
    """Warm-up steps, or a fraction of the run. Default: 5%, rounded down."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """Decoupled weight decay on matrices; biases and norms have none."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """Adam's decay rates."""
    eps: Positive = 1e-8
    """Adam's epsilon."""
    galore: Galore = Galore()


class Evaluation(Section):
    data: Sources = ()
    """Held-out data, read with the settings of `data`."""
    rows: Annotated[Steps | None, Fact.FIXED] = None
    """Rows to hold out (below 1: their share), or to read from `eval.data`. 0 turns evaluation off."""
    folds: Annotated[Annotated[Whole, Field(ge=0, le=20), AfterValidator(_not_one)] | None, Fact.FIXED] = None
    """For an encoder: cross-validate on this many folds, and train on every row. 0 holds rows out instead."""
    metric: Annotated[Annotated[str, AfterValidator(_valid_metric)] | None, RUNS_A_FILE, ASKS_A_JUDGE] = None
    """The task's score, in place of the one that fits the data: a name, a judge, or `FILE.py:FUNCTION`."""
    samples: Annotated[Whole, Field(ge=0)] = 3
    """Held-out prompts to answer before and after training."""
    every: Interval | None = None
    """Also evaluate every this many steps, or this fraction of the run."""
    keep_best: bool = True
    """With `every`, the output is the evaluated step with the best score on a validation set."""
    patience: Count | None = None
    """Stop after this many evaluations without a new best."""

    @property
    def chooses_a_step(self) -> bool:
        return bool(self.every and (self.keep_best or self.patience))

    @model_validator(mode="after")
    def _patience_needs_evaluations(self) -> Self:
        if self.patience and not self.every:
            raise ValueError("patience counts evaluations, so it needs eval.every")
        return self


class Checkpoints(Section):
    every: Interval | None = None
    """Save every this many steps, or this fraction of the run."""
    minutes: Positive = 5.0
    """Save when this long has passed since the last checkpoint."""
    keep: Count = 2
    """How many of the newest to keep, beside the best."""


class Wandb(Section):
    project: Name = "luthier"
    """The Weights & Biases project."""
    name: Name | None = None
    """The run's name there. Default: its folder's."""
    group: Name | None = None
    """The run's group."""
    tags: Names = ()
    """Tags, beside those for the model, the method and the objective."""


class Trackers(Section):
    every: Interval | None = None
    """Report the mean of this many steps, or this fraction of a stage, to the trackers and as a line of output."""
    tensorboard: bool = False
    """Write TensorBoard logs into the run."""
    wandb: Wandb | None = None
    """Log to Weights & Biases. The key comes from `WANDB_API_KEY`."""


class Markers(Section):
    while_training: Annotated[Name | None, Fact.OUTPUT] = None
    """A file that exists in the working directory while training runs, for a scheduler to watch."""
    when_done: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    """The name of a file that is written into the run when it is done."""


class Export(Section):
    to: Literal["merged", "gguf", "onnx", "hub", "adapter", "tokenizer", "recipe"]
    """What to write."""
    out: Annotated[Name, Fact.OUTPUT]
    """A new folder or file, where `{run}` stands for the run directory; for `hub`, owner/name."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The merged weights' type. `auto` is the base model's 16-bit type, or else fp32."""
    quant: Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$")] = "Q8_0"
    """The GGUF type: F16, F32, Q8_0, Q4_0, or with `llama-quantize` a K-quant such as Q4_K_M."""
    merge: bool = False
    """Upload the merged model instead of the adapter."""
    public: Annotated[bool, NeedsConsent("publishes the model on the Hub")] = False
    """Create the Hub repository as public."""


class Runtime(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), Fact.WHOLE_RUN] = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    """The precision of matrix products. `int8` is for frozen layers, in training on a CPU. Trained weights are fp32."""
    beside_int8: Literal["auto", "fp32", "bf16"] = "auto"
    """With `precision: int8`, the precision of all other products, and of evaluation."""
    matmul: Literal["auto", "luthier", "default", "onednn"] = "auto"
    """Whose matrix products a CPU uses: Luthier's own, torch's default or oneDNN's. `auto` times them."""
    pack_tokens: Count | None = None
    """Most tokens in one forward pass. Changes speed and memory, and which noise dropout draws."""
    fast_path: bool = True
    """Set to false to run the plain model on padded rows."""
    compile: bool = False
    """Compile each decoder block with `torch.compile`. It needs a C++ compiler or Triton, and slows the start."""
    activation_checkpointing: bool | None = None
    """Recompute activations to save memory. Default: only if nothing else fits."""
    memory_gb: Positive | None = None
    """The memory to plan for, per process. Default: the device's or the container's."""
    devices: Annotated[Count, Fact.WHOLE_RUN] = 1
    """Data-parallel processes."""
    shard: Annotated[bool, Fact.WHOLE_RUN] = False
    """Shard weights, gradients and optimizer state over the processes, with FSDP2."""
    device_map: Literal["auto", "balanced", "balanced_low_0", "sequential"] | dict[str, int | str] | None = None
    """Spread the layers of one process over several GPUs."""
    max_memory: dict[int | str, int | str] | None = None
    """With `device_map`, the most to put on each GPU, such as `{0: 20GiB}`."""

    @property
    def floats(self) -> Literal["auto", "fp32", "bf16", "fp16"]:
        """The precision of weights and activations, and of every product that is not in int8."""
        return self.beside_int8 if self.precision == "int8" else self.precision

    @model_validator(mode="after")
    def _one_way_to_spread(self) -> Self:
        if self.device_map and (self.devices > 1 or self.shard):
            raise ValueError("device_map is for one process; use it or --devices with --shard, not both")
        if self.max_memory and not self.device_map:
            raise ValueError("max_memory needs device_map; to limit one device, set runtime.memory_gb")
        return self


class Recipe(Section):
    version: Annotated[Literal[1], BeforeValidator(_not_a_switch), Fact.WHOLE_RUN] = 1
    """The recipe format."""
    defaults: Annotated[Count, AfterValidator(_known_edition), Fact.WHOLE_RUN] = LATEST_DEFAULTS
    """The edition of the defaults for all that is left unset. A recipe with `version` and without this has 1."""
    model: Annotated[BaseModelSpec, Fact.WHOLE_RUN] = BaseModelSpec()
    data: Data = Data()
    objective: Annotated[str, AfterValidator(_known_objective), Fact.FIXED] = "sft"
    """What is minimised: `sft`, `dpo`, `kto`, `orpo`, `simpo` or `grpo`. With a `teacher`, `sft` is distillation."""
    loss: Annotated[Loss, Fact.FIXED] = Loss()
    rewards: Rewards = Rewards()
    episodes: Episodes = Episodes()
    sampling: Annotated[SamplingSettings, Fact.FIXED] = SamplingSettings()
    method: Annotated[Literal["lora", "qlora", "full"], Fact.FIXED] = "lora"
    """Train an adapter, an adapter on quantized weights, or every weight."""
    lora: Annotated[Lora, Fact.FIXED] = Lora()
    quantization: Annotated[Quantization, Fact.FIXED] = Quantization()
    encoder: Annotated[EncoderSettings, Fact.FIXED] = EncoderSettings()
    teacher: Teacher | None = None
    minutes: Annotated[Positive | None, Fact.WHOLE_RUN] = None
    """End within this time, with the verdict. Once the machine is timed, the steps are stored in its place."""
    search: Annotated[tuple[Searchable, ...], BeforeValidator(_as_list), Fact.WHOLE_RUN] = ()
    """The settings to search within `minutes`, as `luthier tune` does. The best are stored in its place."""
    training: Annotated[Training, Fact.FIXED] = Training()
    optimizer: Annotated[Optimizer, Fact.FIXED] = Optimizer()
    eval: Evaluation = Evaluation()
    checkpoints: Checkpoints = Checkpoints()
    runtime: Runtime = Runtime()
    trackers: Annotated[Trackers, Fact.WHOLE_RUN] = Trackers()
    markers: Annotated[Markers, Fact.WHOLE_RUN] = Markers()
    stages: Annotated[tuple[dict[str, JsonValue], ...], Fact.WHOLE_RUN] = ()
    """Stages that run in order. Each holds the sections in which it differs from the top."""
    export: Annotated[tuple[Export, ...], BeforeValidator(_as_list), Fact.WHOLE_RUN] = ()
    """Exports to make when training is done."""
    notes: Annotated[tuple[str, ...], Fact.WHOLE_RUN] = ()
    """Shown in the plan. A converted config lists here the keys that are not applied."""
    out: Annotated[Name | None, Fact.WHOLE_RUN, Fact.OUTPUT] = None
    """The run directory. Default: a new one under `runs/`."""

    def changed_settings(self) -> dict[str, Any]:
        """Those that differ from the defaults. A named model or method counts, since it rules encoders out."""
        settings = self.model_dump(mode="json", exclude_defaults=True, warnings=False)
        if "name" in self.model.model_fields_set:
            settings["model"] = {"name": self.model.name, **settings.get("model", {})}
        return settings | ({"method": self.method} if "method" in self.model_fields_set else {})

    @property
    def applied_quantization(self) -> Quantization | None:
        return self.quantization if self.method == "qlora" else None

    @property
    def objective_name(self) -> str:
        """The module in `luthier.objectives` that trains this recipe."""
        if self.teacher and self.objective != "sft":
            raise InputError("teacher", f"cannot be combined with the objective {self.objective}.", key="teacher")
        return "distillation" if self.teacher and self.teacher.scores else self.objective

    @property
    def can_thin_prompts(self) -> bool:
        """Trained prompts must stay whole, and a teacher's cache knows only the rows as they are."""
        is_cached = self.teacher is not None and self.teacher.cache_top_k is not None
        return self.objective == "sft" and self.data.train_on != "all" and not is_cached

    @property
    def helper_models(self) -> dict[str, Teacher | None]:
        return {key: getattr(self, key) for key in HELPER_MODELS}
