"""The form's fields, and their names in place of a terminal's flags."""

import re
from typing import Any, NamedTuple, get_args

from luthier.recipe import keys
from luthier.recipe.options import FLAGS

Values = dict[str, Any]
"""What the controls show, by recipe key: text, or true or false for a switch. Empty means the default."""
AUTOMATIC = "Automatic, by the task"


class Field(NamedTuple):
    path: str
    label: str
    hint: str = ""
    """What an empty field stands for."""

    @property
    def setting(self) -> Any:
        """The recipe has a pair's two columns in one setting."""
        return keys.fields()["data.answer" if self.path == "rejected" else self.path]

    @property
    def choices(self) -> tuple[str, ...]:
        if self.path == "objective":  # The recipe takes any text here, and checks it afterwards.
            return tuple(OBJECTIVES)
        options = get_args(self.setting.annotation)
        return tuple(map(str, options)) if options and all(isinstance(each, str | int) for each in options) else ()

    @property
    def is_switch(self) -> bool:
        return self.setting.annotation is bool

    @property
    def empty(self) -> Any:
        default = self.setting.default
        if self.path == "model.name":
            return AUTOMATIC
        return default if self.is_switch else str(default) if self.choices else ""


DATA, MODEL, TEMPLATE = Field("data.sources", "Data"), Field("model.name", "Model"), Field("data.template", "Template")
PROMPT, ANSWER = Field("data.prompt", "Prompt column"), Field("data.answer", "Answer column")
REJECTED, TASK = Field("rejected", "Rejected column"), Field("data.task", "Task")
OBJECTIVE, MINUTES = Field("objective", "Learn from"), Field("minutes", "Minutes to spend", "no limit")
ENCODING = Field("data.encoding", "Text encoding", "detected")
START_FROM = Field("model.start_from", "Run, checkpoint or adapter")
REWARDS = Field("rewards.use", "Rewards, one a line", "by the answers")
OBJECTIVES = {
    "sft": "The answers (SFT)",
    "dpo": "Better and worse answers (DPO)",
    "kto": "Good and bad answers (KTO)",
    "orpo": "Better and worse, imitating too (ORPO)",
    "simpo": "Better and worse, by the token (SimPO)",
    "grpo": "Its own tries, rewarded (GRPO)",
}
SEPARATORS = (
    Field("data.separators.examples", "Between examples", r"\n####\n"),
    Field("data.separators.answer", "Before the output", r"\n/\n"),
    Field("data.separators.variables", "Between inputs", r"\n-\n"),
)
FOLDED = {
    "Method": (
        Field("method", "Method"),
        Field("runtime.precision", "Precision"),
        Field("quantization.bits", "Bits, with qlora"),
        Field("quantization.type", "4-bit type, with qlora"),
        Field("lora.rank", "LoRA rank", "16"),
        Field("lora.alpha", "LoRA alpha", "twice the rank"),
        Field("lora.dropout", "LoRA dropout", "0"),
        Field("lora.target_modules", "Adapted modules", "all linear layers"),
        Field("lora.modules_to_save", "Fully trained modules", "none"),
    ),
    "Reading the data": (
        Field("data.system", "System prompt", "the rows' own"),
        Field("data.format", "Row shape"),
        Field("data.max_length", "Most tokens in a row", "automatic"),
        Field("data.overlong", "Longer rows"),
        Field("data.subset", "Subset or sheet", "the only one"),
        Field("data.split", "Split", "train"),
        ENCODING,
        Field("data.bad_rows", "Unreadable rows"),
    ),
    "Batch and schedule": (
        Field("training.epochs", "Epochs", "automatic"),
        Field("training.steps", "Steps", "from the epochs"),
        Field("training.batch_size", "Batch size", "automatic"),
        Field("optimizer.lr", "Learning rate", "automatic"),
        Field("optimizer.schedule", "Schedule"),
        Field("training.replay", "Share of general examples", "0; 0.1 with tools"),
        Field("optimizer.warmup", "Warm-up steps", "automatic"),
    ),
    "Evaluation and saving": (
        Field("eval.data", "Held-out file", "none"),
        Field("eval.rows", "Rows to hold out", "automatic"),
        Field("eval.every", "Evaluate every", "start and end"),
        Field("checkpoints.every", "Save every", "5 minutes"),
        Field("checkpoints.keep", "Checkpoints to keep", "2"),
        Field("out", "Run folder", "new, in runs/"),
    ),
    "Preferences and rewards": (
        REWARDS,
        Field("loss.beta", "Beta", "the objective's own"),
        Field("sampling.samples", "Samples for a prompt", "8"),
        Field("sampling.max_new_tokens", "Most tokens in a sample", "256"),
    ),
    "Teacher": (
        Field("teacher.name", "Teacher model or run", "none"),
        Field("teacher.unlabelled", "File of prompts for it to answer", "none"),
        Field("teacher.on_policy", "Score the student's own answers"),
        Field("teacher.alpha", "Teacher's share", "0.5"),
        Field("teacher.temperature", "Temperature", "1"),
        Field("teacher.cache_top_k", "Top tokens to cache", "no cache"),
    ),
    "Trackers": (
        Field("trackers.tensorboard", "TensorBoard"),
        Field("trackers.wandb.project", "Weights & Biases project", "off"),
    ),
    "Continue earlier work": (START_FROM,),
}
SECTIONS = {
    "data": (DATA,),
    "paste": SEPARATORS,
    "columns": (PROMPT, ANSWER, REJECTED, TASK, TEMPLATE),
    "model": (MODEL,),
    "goal": (OBJECTIVE, MINUTES),
    **FOLDED,
}
FIELDS = {field.path: field for fields in SECTIONS.values() for field in fields}
EMPTY: Values = {path: field.empty for path, field in FIELDS.items()}
SOURCES, NAME_LISTS = ("data.sources", "eval.data"), ("lora.target_modules", "lora.modules_to_save")
SECTION_OF = {field.path: section for section, fields in SECTIONS.items() for field in fields}
PATHS = {flag: path for path, flag in FLAGS.items()}
FLAG = re.compile(r"(?<![\w'\"-])(?:--set '?([a-z_.]+)=([^\s']*[^\s'.,])'?|(--[a-z]+(?:-[a-z]+)*)\b)")


def _page_s_name(found: re.Match[str]) -> str:
    path = found[1] or PATHS.get(found[3])
    if path is None:
        return found[0]
    if path not in FIELDS:
        return f'"{path}: {found[2]}" in the recipe' if found[1] else f"the recipe's {path}"
    return f'"{FIELDS[path].label}"' + (f" {found[2]}" if found[1] and found[2] != "NAME" else "")


def in_page_words(text: str) -> str:
    """A message with each flag called what the page calls it. Quoted text and whole commands stay as they are."""
    pieces = re.split(r"(luthier \w.*|(?<![\w=])'[^']*'(?!\w))", re.sub(r"--set '([^']*)'", r"--set \1", text))
    return "".join(piece if at % 2 else FLAG.sub(_page_s_name, piece) for at, piece in enumerate(pieces))
