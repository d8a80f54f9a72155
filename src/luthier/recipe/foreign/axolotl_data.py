"""Axolotl's data sets and templates, as a recipe's sources and data settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Formatter
from typing import Any

from luthier.recipe.foreign import templates, translation
from luthier.recipe.foreign.templates import Wording
from luthier.recipe.foreign.translation import KeyRules, Translation
from luthier.recipe.schema import JINJA_SUFFIXES

# Models that were trained on these prompts expect them word for word.
TASK = "Below is an instruction that describes a task"
REQUEST = "Write a response that appropriately completes the request."
OPENING_WITH_INPUT = f"{TASK}, paired with an input that provides further context. {REQUEST}"
OPENING_WITHOUT_INPUT = f"{TASK}. {REQUEST}"


@dataclass(frozen=True)
class Style:
    system: str
    with_input: str
    without_input: str

    def prompt(self, *, has_opening: bool = True) -> Wording:
        system = self.system if has_opening else ""
        return Wording(
            system.format(OPENING_WITH_INPUT) + self.with_input,
            system.format(OPENING_WITHOUT_INPUT) + self.without_input,
        )


STYLES = {
    "instruct": Style(
        "{}\n\n",
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
        "### Instruction:\n{instruction}\n\n### Response:\n",
    ),
    "chat": Style("SYSTEM: {}\n", "USER: {instruction}\n{input}\nASSISTANT:", "USER: {instruction}\nASSISTANT:"),
    "chatml": Style(
        "<|im_start|>system\n{}<|im_end|>\n",
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "phi": Style(
        "<|system|>\n{}<|end|>\n",
        "<|user|>\n{instruction}<|end|>{input}<|assistant|>",
        "<|user|>\n{instruction}<|end|>\n<|assistant|>\n",
    ),
}
ALPACA = STYLES["instruct"].prompt()
COLUMNS: dict[str, dict[str, str]] = {
    "alpaca": {},
    "gpteacher": {"instruction": "instruction", "input": "input", "output": "response"},
    "oasst": {"instruction": "INSTRUCTION", "output": "RESPONSE"},
}


def _built_in_strategy(dataset: Translation, name: str) -> tuple[Wording, dict[str, str]] | None:
    """The prompt and columns of a type such as `alpaca` or `oasst:chat`, if Luthier can write that prompt."""
    if name in ("alpaca_instruct", "alpaca_instruct.load_no_prompt"):
        return STYLES["instruct"].prompt(has_opening=name == "alpaca_instruct"), {}
    if name == "alpaca_chat.load_no_prompt":
        return STYLES["chat"].prompt(has_opening=False), {}
    if name == "alpaca_chat":
        name = f"alpaca:{dataset.text('conversation', 'chat')}"
    kind, _, style = name.partition(":")
    if kind in COLUMNS and (style or "instruct") in STYLES:
        return STYLES[style or "instruct"].prompt(), COLUMNS[kind]
    return None


def _format(mapping: Translation, key: str, default: str, variables: tuple[str, ...]) -> str:
    text = str(mapping.take(key, default))
    try:
        names = {name for _, name, _, _ in Formatter().parse(text) if name is not None}
    except ValueError:
        raise mapping.refuse(key, "has a brace without its partner.", "Write a literal brace twice.") from None
    if not names <= set(variables):
        allowed = " and ".join(f"{{{name}}}" for name in variables)
        raise mapping.refuse(key, f"may only hold {allowed}.", "Name columns with the field_ keys.")
    return text


def _custom(mapping: Translation) -> tuple[Wording, dict[str, str]]:
    """The prompt and columns of a `type` that is a mapping."""
    columns = {name: mapping.text(f"field_{name}", name) for name in ("instruction", "input", "output", "system")}
    system_format = _format(mapping, "system_format", "{system}", ("system",))
    system = mapping.text("system_prompt")
    default_system = system_format.format(system=system) if system else ""
    prompt = Wording(
        _format(mapping, "format", "{instruction} {input} ", ("instruction", "input")),
        _format(mapping, "no_input_format", "{instruction} ", ("instruction",)),
        default_system.replace("{", "{{").replace("}", "}}"),
        system_format,
    )
    return prompt, columns


DATASET_RULES = KeyRules(
    lacking={
        "shards": "random shards of a data set, only slices such as `split: train[:25%]`",
        "skip": "skipping of rows, only slices such as `split: train[1000:]`",
        "drop_system_message": "way to drop system turns",
        "input_transform": "transforms of rows",
        "logprobs_field": "distillation from stored log-probabilities, only from a --teacher",
    },
    differing={
        "trust_remote_code": "a data set's code is never run",
        "split_thinking": "reasoning inside an answer is left there",
    },
    idle="ds_type shards_idx preprocess_shards temperature",
)
LOADERS = ("json", "csv", "parquet", "arrow", "text")
TEMPLATE_KEYS = ("chat_template", "chat_template_jinja")
PREFERENCE_FIELDS = ("messages", "system", "prompt", "chosen", "rejected", "completion", "label", "tools")
PREFERENCE_STYLES = ("chat_template", "chatml", "llama3", "zephyr", "user_defined", "passthrough")
ASSISTANT = {"assistant", "gpt"}
CHAT_KEYS = "field_* message_* roles roles_to_train train_on_eos train_on_eot chat_template chat_template_jinja"
TURN_KEYS = {
    "message_field_role": "role",
    "message_field_content": "content",
    "message_field_training": "train",
    "message_field_training_detail": "train_detail",
    "field_thinking": "reasoning_content",
    "field_human": "user",
    "field_model": "assistant",
}


@dataclass(frozen=True)
class Dataset:
    config: Translation
    sources: list[dict[str, Any]]
    format: str
    prompt: Wording | None


def _data_files(dataset: Translation, split: str) -> list[str]:
    by_split = dataset.take("data_files")
    if not isinstance(by_split, Mapping):
        return dataset.texts("data_files")
    if not (files := dataset.part("data_files", {split: by_split.get(split)}).texts(split)):
        raise dataset.refuse("data_files", f"lists no files for the split {split}.", "Add them, or set split.")
    return files


def _locations(dataset: Translation, default_split: str) -> list[dict[str, Any]]:
    dataset.required("path")
    path = dataset.text("path")
    if "://" in path and not path.startswith(("hf://datasets/", "https://huggingface.co/datasets/")):
        dataset.lacks("path", "reader for URLs or cloud storage", "Download the data, and give its path.")
    common = {"path": path, "subset": dataset.text("name"), "revision": dataset.text("revision")}
    split = dataset.text("split", dataset.text("train_on_split", ""))
    name, bracket, bounds = split.partition("[")
    files = _data_files(dataset, name or default_split)
    if not files:
        if not split and default_split != "train" and translation.is_hub_name(dataset, path):
            split = default_split
        return [common | {"split": each.strip() or None} for each in split.split("+")]
    if bracket and len(files) > 1:
        dataset.lacks("split", "slice across several data_files", "List the data set once for each file.")
    # Files that are named are read whatever their names: `datasets` calls them all `train`.
    common["split"] = f"train[{bounds}" if bracket else None
    if path in LOADERS:
        return [common | {"path": file} for file in files]
    is_local = translation.root_of(dataset, path) is not None
    return [
        common | {"path": file} if is_local and translation.root_of(dataset, file) else common | {"files": file}
        for file in files
    ]


def _turn_names(dataset: Translation) -> dict[str, str]:
    names = {str(old): new for new, old in dataset.part("message_property_mappings").take_all().items()}
    names |= {old: new for key, new in TURN_KEYS.items() if (old := dataset.text(key))}
    roles = dataset.part("roles")
    for role in roles.source:
        names |= dict.fromkeys(roles.texts(role), role)
    return names


def _chat_fields(dataset: Translation, trains_all: bool) -> dict[str, Any]:
    turn_names = _turn_names(dataset)
    roles = {turn_names.get(role, role) for role in dataset.names("roles_to_train", "assistant")}
    if not trains_all and not (roles and roles <= ASSISTANT):
        fix = "Set it to [assistant], or use train_on_inputs for all turns."
        dataset.lacks("roles_to_train", "choice of speakers to train", fix)
    for key in ("train_on_eos", "train_on_eot"):
        if dataset.text(key, "turn") not in (("turn", "all") if trains_all else ("turn",)):
            dataset.lacks(key, "choice of end tokens: each trained turn's is trained", "Set it to turn.")
    if dataset.text("template_thinking_key", "thinking") not in ("thinking", "reasoning_content"):
        fix = "Have the template read reasoning_content."
        dataset.lacks("template_thinking_key", "other name under which a template gets the reasoning", fix)
    columns = {name: dataset.text(f"field_{name}") for name in ("messages", "tools", "system")}
    if not any(columns.values()):
        return {"turn_names": turn_names}
    return {"turn_names": turn_names, "columns": {name: column or name for name, column in columns.items()}}


def _reading(dataset: Translation, kind: Any, trains_all: bool) -> tuple[str, Wording | None, dict[str, Any]]:
    """The row format, the prompt and the source's own settings for a data set's `type`."""
    if kind in ("chat_template", "sharegpt", None):
        return "chat" if kind else "auto", None, _chat_fields(dataset, trains_all)
    dataset.ignore(CHAT_KEYS)
    if kind in ("completion", "pretrain"):
        return "text", None, {"columns": {"text": dataset.text("field", dataset.text("text_column", "text"))}}
    if isinstance(kind, Mapping):
        prompt, columns = _custom(dataset.part("type"))
        return "alpaca", prompt, {"columns": columns}
    if strategy := _built_in_strategy(dataset, dataset.text("type")):
        return "alpaca", strategy[0], {"columns": strategy[1]}
    fix = "Use alpaca, chat_template or completion, or describe the rows with field_instruction and format."
    dataset.lacks("type", f"prompt strategy {kind!r:.60}", fix)
    return "auto", None, {}


def _preference_columns(dataset: Translation, kind: Any) -> dict[str, str]:
    """The columns that a data set's `type` or its own keys name. Those of Axolotl's named types are recognised."""
    holder = dataset.part("type") if isinstance(kind, Mapping) else dataset
    if not isinstance(kind, Mapping) and kind and str(kind).partition(".")[0] not in PREFERENCE_STYLES:
        dataset.lacks("type", f"prompt strategy {kind!r:.60}", "Use chat_template.default.")
    for name in ("prompt", "chosen", "rejected", "completion"):
        if holder.text(f"{name}_format", f"{{{name}}}") != f"{{{name}}}":
            holder.lacks(f"{name}_format", "key for such a format", "Remove it, and give a template with --template.")
    if isinstance(kind, Mapping) or str(kind).startswith(("user_defined", "passthrough")):
        dataset.remarks.append(f"{dataset.prefix}type: its texts are put into the chat template here.")
    columns = {name: holder.text(f"field_{name}") for name in PREFERENCE_FIELDS}
    return {name: column or name for name, column in columns.items()} if any(columns.values()) else {}


def _dataset(dataset: Translation, key: str, config: Translation) -> Dataset:
    kind = dataset.take("type") or ("pretrain" if key == "pretraining_dataset" else None)
    row_format, prompt = "auto", None
    if config.is_on("rl"):
        fields = {"columns": _preference_columns(dataset, kind), "turn_names": _turn_names(dataset)}
    else:
        row_format, prompt, fields = _reading(dataset, kind, config.switch("train_on_inputs"))
    locations = _locations(dataset, "test" if key == "test_datasets" else "train")
    return Dataset(dataset, [location | fields for location in locations], row_format, prompt)


def read(config: Translation, key: str) -> list[Dataset]:
    """The data sets under `datasets`, `test_datasets` or `pretraining_dataset`."""
    given = config.take(key)
    if given and isinstance(given, str) and key == "pretraining_dataset":
        given = {"path": given}
    is_single = isinstance(given, Mapping) and "path" in given
    entries = [config.part(key, given, DATASET_RULES)] if is_single else config.items(key, DATASET_RULES)
    return [_dataset(entry, key, config) for entry in entries]


def sources(datasets: list[Dataset]) -> list[dict[str, Any]]:
    return [source for dataset in datasets for source in dataset.sources]


def _jinja(holder: Translation) -> str:
    """The file for `chat_template_jinja`, which is a template or the path of one."""
    holder.required("chat_template_jinja")
    text: str = holder.text("chat_template_jinja")
    if "{" in text:
        return templates.stored(holder, text, ".jinja")
    root = translation.root_of(holder, text)
    path = root / text if root else Path(text)
    if not text.lower().endswith(JINJA_SUFFIXES) or not path.is_file():
        raise holder.refuse("chat_template_jinja", "is neither a template nor a .jinja file.", "Check the path.")
    return str(path)


def _chat_template(config: Translation, dataset: Translation) -> str | None:
    own = [dataset.take(key) for key in TEMPLATE_KEYS]
    holder = dataset if any(own) else config
    if dataset.text("conversation"):
        return templates.named(dataset, "conversation")
    if (style := str(dataset.peek("type")).partition(".")[0]) == "chatml" and config.is_on("rl"):
        return templates.stored(config, templates.CHATML, ".jinja")
    if style in ("llama3", "zephyr") and config.is_on("rl"):
        return templates.named(dataset, "type")
    name = holder.text("chat_template", "jinja" if holder.take("chat_template_jinja") else "tokenizer_default")
    if name == "jinja":
        return _jinja(holder)
    holder.ignore("chat_template_jinja")
    return None if name == "tokenizer_default" else templates.named(holder, "chat_template")


def template(config: Translation, datasets: list[Dataset]) -> str | None:
    """The one template that all data sets are written with."""
    prompts = {dataset.prompt for dataset in datasets if dataset.prompt}
    chats = {_chat_template(config, each.config) for each in datasets if each.format in ("chat", "auto")}
    for key in TEMPLATE_KEYS:
        if key in config.unread() and config.peek(key) != "tokenizer_default":
            config.remark(key, "is not applied: no data set is written with it, and it is not saved with the model.")
    config.take("chat_template")
    if all(dataset.prompt for dataset in datasets) and len(prompts) == 1:
        return "alpaca" if ALPACA in prompts else templates.stored(config, prompts.pop().as_json(), ".json")
    if len(chats) > 1 or prompts - {ALPACA}:
        config.lacks("datasets", "template for each data set", "Give them all the same type and template.")
    elif prompts:
        config.remarks.append("The data sets mix types, so Alpaca rows go through the chat template, not their prompt.")
    return chats.pop() if chats else None
