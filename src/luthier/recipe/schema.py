"""The recipe: every setting of a run. `None` means "choose from the model, the data and the hardware"."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

RECIPE_VERSION = 1
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _whole_or_fraction(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("should be a whole number of steps, or a fraction of the run below 1")
    return int(value) if value == int(value) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _valid_order(value: str) -> str:
    if value not in ("shuffle", "file") and not (value.startswith("by:") and value[3:]):
        raise ValueError("should be shuffle, file or by:FIELD")
    return value


Number = Annotated[float, BeforeValidator(_not_a_switch)]
Whole = Annotated[int, BeforeValidator(_not_a_switch)]
Count = Annotated[Whole, Field(ge=1, lt=2**53)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, lt=1)]
Steps = Annotated[Number, Field(ge=0), AfterValidator(_whole_or_fraction)]
Name = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Format = Literal["auto", "chat", "alpaca", "prompt-answer", "preference", "text", "pasted", "pairs", "tokens"]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Source(Section):
    path: Name
    """A file, folder, glob or Hub data set. A plain string in place of a source means this."""
    subset: Name | None = None
    """The data set's subset, or the workbook's sheet."""
    split: Name | None = None
    """The data set's split. Default: `train`."""
    files: Name | None = None
    """A glob that picks files inside the folder or Hub repository."""
    revision: Name | None = None
    """A branch, tag or commit of a Hub data set."""
    weight: Positive | None = None
    """This source's share of the mix. Without weights, sources are joined in order."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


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
    sources: Sources = ()
    """What to train on. `data: FILE` is short for one source."""
    subset: Name | None = None
    """The subset of every source that names none."""
    split: Name | None = None
    """The split of every training source that names none."""
    format: Format = "auto"
    """The row shape."""
    prompt: Name | None = None
    """The prompt column. Several, separated by commas, are joined."""
    answer: Name | None = None
    """The answer column."""
    system: str | None = None
    """A system prompt for every row."""
    template: Name | None = None
    """A JSON prompt template, used in place of the chat template."""
    train_on: Literal["answers", "last", "all"] = "answers"
    """Train every answer, only the last one, or prompts too."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """Most tokens in an example."""
    text_length: Annotated[Count, Field(ge=2)] | None = None
    """Tokens in a block of plain text. Default: `max_length` if you set that, else 1,024."""
    overlong: Literal["cut", "drop", "error"] = "cut"
    """What happens to a longer example. Plain text is always split instead."""
    pack_text: bool = True
    """Join short plain-text documents into blocks of up to `text_length` tokens."""
    order: Annotated[str, AfterValidator(_valid_order)] = "shuffle"
    """`shuffle`, `file` or `by:FIELD`."""
    limit: Count | None = None
    """Read only the first this many rows."""
    stream: bool = False
    """Read the data while training instead of tokenizing it to disk first."""
    bad_rows: Literal["error", "skip"] = "error"
    """Stop at a row that cannot be read, or skip and count it."""
    encoding: Name | None = None
    """The text encoding of the files, such as `cp1251`."""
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
    def sort_field(self) -> str | None:
        return self.order[3:] if self.order.startswith("by:") else None


class BaseModelSpec(Section):
    name: Name = DEFAULT_MODEL
    """A Hub name or a folder. `model: NAME` is short for this."""
    revision: Name | None = None
    """A branch, tag or commit on the Hub."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Lora(Section):
    rank: Count = 16
    """The adapter's rank."""
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    dropout: Share = 0.0
    """Dropout on the adapter's input."""


class Training(Section):
    epochs: Positive | None = None
    """Passes over the data. May be a fraction."""
    steps: Count | None = None
    """Optimizer steps, in place of `epochs`."""
    batch_size: Count | None = None
    """Examples per optimizer step, over all devices."""
    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    """Fixes the hold-out, the data order, the adapter's start and dropout."""


class Optimizer(Section):
    lr: Annotated[Number, Field(ge=0)] | None = None
    """The peak learning rate."""
    schedule: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """A Transformers learning-rate schedule."""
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


class Evaluation(Section):
    data: Sources = ()
    """Held-out data, read with the settings of `data`."""
    rows: Annotated[Whole, Field(ge=0)] | None = None
    """Rows to hold out of the training data, or to read from `eval.data`. 0 turns evaluation off."""
    samples: Annotated[Whole, Field(ge=0)] = 3
    """Held-out prompts to answer before and after training."""


class Runtime(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `mps`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of matrix products. Trained weights and optimizer state are always fp32."""
    matmul: Literal["auto", "default", "onednn"] = "auto"
    """The library for fp32 products on a CPU. `auto` times both."""
    pack_tokens: Count | None = None
    """Most tokens in one forward pass. Changes only speed and memory."""
    fast_path: bool = True
    """Set to false to run the plain model on padded rows."""


class Recipe(Section):
    version: Annotated[Literal[1], BeforeValidator(_not_a_switch)] = 1
    """The recipe format."""
    model: BaseModelSpec = BaseModelSpec()
    data: Data = Data()
    method: Literal["lora", "full"] = "lora"
    """Train an adapter or every weight."""
    lora: Lora = Lora()
    training: Training = Training()
    optimizer: Optimizer = Optimizer()
    eval: Evaluation = Evaluation()
    runtime: Runtime = Runtime()
    out: Name | None = None
    """The run directory. Default: a new one under `runs/`."""
