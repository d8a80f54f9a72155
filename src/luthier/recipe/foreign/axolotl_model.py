"""Axolotl's keys for the model, its tokenizer and its adapter."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from luthier.recipe.foreign import trainer_arguments, translation
from luthier.recipe.foreign.translation import KeyRules, Translation
from luthier.storage import read_json

ADAPTERS = {"lora": "lora", "qlora": "qlora", None: "full"}
PEFT_OPTIONS = {
    "lora_target_parameters": "target_parameters",
    "lora_exclude_modules": "exclude_modules",
    "lora_rank_pattern": "rank_pattern",
    "lora_alpha_pattern": "alpha_pattern",
    "peft_layers_to_transform": "layers_to_transform",
    "peft_layers_pattern": "layers_pattern",
    "peft_ensure_weight_tying": "ensure_weight_tying",
}
TOKEN_RULES = KeyRules(idle="pad_token unk_token")  # Nothing is padded, and neither is put into an example.
BNB_RULES = KeyRules(idle="bnb_4bit_compute_dtype bnb_4bit_quant_storage llm_int8_has_fp16_weight")
TABLES = ("embed_tokens", "lm_head", "wte", "embed_in", "embed_out")
LANGUAGE_MODEL = {"model.language_model", "lm_head"}


def _own_token(config: Translation, tokenizer: str, role: str) -> str | None:
    """A local tokenizer's start or end token. Converting never asks the Hub."""
    if root := translation.root_of(config, tokenizer):
        with suppress(OSError, ValueError, AttributeError):
            token = read_json(root / tokenizer / "tokenizer_config.json").get(role)
            own: str | None = token.get("content") if isinstance(token, dict) else token
            return own
    return None


def _special_tokens(tokens: Translation, tokenizer: str, is_chat: bool) -> list[str]:
    fix = "Save a tokenizer that has it, and name that in tokenizer_config."
    for role in ("bos_token", "eos_token"):
        wanted, own = tokens.text(role), _own_token(tokens, tokenizer, role)
        if wanted in (None, own):
            continue
        if own and not is_chat:  # A conversation ends as its template says, whatever the end token is.
            tokens.lacks(role, "way to replace the tokenizer's own", fix)
        else:
            tokens.remark(role, f"is not applied: the tokenizer keeps its own. Is that another? {fix}")
    return tokens.texts("additional_special_tokens")


def _added_tokens(config: Translation, tokenizer: str, is_chat: bool) -> list[str]:
    special = _special_tokens(config.part("special_tokens", rules=TOKEN_RULES), tokenizer, is_chat)
    if isinstance(config.take("tokens"), Mapping):  # As early releases wrote special tokens.
        return special + _special_tokens(config.part("tokens", rules=TOKEN_RULES), tokenizer, is_chat)
    return config.texts("tokens") + special


def _require_loadable(config: Translation, name: str) -> None:
    if config.text("base_model_config", name) != name:
        config.lacks("base_model_config", "way to take another model's config", "Put its changes in model_config.")
    stored_format = config.peek("model_quantization_config_kwargs")
    if isinstance(stored_format, Mapping) and stored_format.get("dequantize"):
        config.remark("model_quantization_config", "is not applied: the checkpoint's own config says how it is stored.")
    elif config.is_on("model_quantization_config"):
        config.lacks("model_quantization_config", "quantization but that of bitsandbytes")


def model(config: Translation, is_chat: bool) -> dict[str, Any]:
    config.required("base_model")
    name, tokenizer = config.text("base_model"), config.text("tokenizer_config")
    _require_loadable(config, name)
    changes = config.part("overrides_of_model_config").take_all() | config.part("model_config").take_all()
    if rope := config.part("rope_scaling").take_all():
        changes["rope_scaling"] = rope
    return {
        "name": name,
        "revision": config.text("revision_of_model", config.text("model_revision")),
        "tokenizer": tokenizer,
        "start_from": config.text("lora_model_dir"),
        "add_tokens": _added_tokens(config, tokenizer or name, is_chat),
        "config": changes,
    }


def _targets(config: Translation) -> dict[str, Any]:
    targets = trainer_arguments.targets(config, "lora_target_modules")
    if config.switch("lora_target_linear"):
        if any(name.endswith(TABLES) for name in targets.get("target_modules", ())):
            fix = "List every layer in lora_target_modules, and remove lora_target_linear."
            config.lacks("lora_target_linear", "way to add embeddings or the head to all linear layers", fix)
        return {}
    if config.peek("lora_target_parameters") and not any(targets.values()):
        config.lacks("lora_target_parameters", "adapter on parameters alone", "Add lora_target_modules.")
    return targets


def _peft_options(config: Translation) -> dict[str, Any]:
    options = {new: config.take(old) for old, new in PEFT_OPTIONS.items()}
    options = {name: value for name, value in options.items() if value is not False and value not in (None, [], {})}
    start = config.take("peft_init_lora_weights", True)
    if start in ("gaussian", False):
        options["init_lora_weights"] = start
    elif start not in (True, "loftq"):  # The others change the base weights, which no export would hold.
        config.lacks("peft_init_lora_weights", f"adapter start {start!r:.40}")
    return options


def _trained_tokens(config: Translation) -> list[Any]:
    tokens = config.take("peft_trainable_token_indices") or []
    if isinstance(tokens, list):
        return tokens
    config.lacks("peft_trainable_token_indices", "trained rows by layer", "Give one list of token ids.")
    return []


def _uses_loftq(config: Translation) -> bool:
    loftq = config.part("peft").part("loftq_config")
    if loftq.number("loftq_bits", 4) != 4:
        loftq.lacks("loftq_bits", "LoftQ but for 4 bits", "Set it to 4.")
    return bool(loftq.source) or config.take("peft_init_lora_weights") == "loftq"


def _require_nothing_frozen(config: Translation, method: str) -> None:
    """Refuse keys that freeze part of the language model. Freezing the rest changes nothing."""
    unfrozen = {pattern.strip("^$.*") for pattern in config.texts("unfrozen_parameters")}
    if unfrozen and not (method == "full" and unfrozen >= LANGUAGE_MODEL):
        fix = "Remove it. With an adapter, lora_modules_to_save trains chosen modules in full."
        config.lacks("unfrozen_parameters", "training of only some parameters", fix)


def method(config: Translation) -> dict[str, Any]:
    """The recipe's `method`, `quantization` and `lora`."""
    name = config.choice("adapter", ADAPTERS, None, "adapter of the kind")
    four_bit, eight_bit = config.switch("load_in_4bit"), config.switch("load_in_8bit")
    loftq = _uses_loftq(config)
    if not config.text("adapter") and (four_bit or eight_bit):
        config.lacks("adapter", "training of quantized weights themselves", "Set adapter to qlora.")
    _require_nothing_frozen(config, name)
    bnb = config.part("bnb_config_kwargs", rules=BNB_RULES)
    return {
        "method": "qlora" if name == "lora" and (four_bit or eight_bit or loftq) else name,
        "quantization": {
            "bits": 8 if eight_bit else 4,
            "type": bnb.text("bnb_4bit_quant_type"),
            "double": bnb.switch("bnb_4bit_use_double_quant", None),
        },
        "lora": {
            "rank": config.number("lora_r"),
            "alpha": config.number("lora_alpha"),
            "dropout": config.number("lora_dropout"),
            **_targets(config),
            "modules_to_save": config.names("lora_modules_to_save"),
            "train_tokens": _trained_tokens(config),
            "rslora": config.switch("peft_use_rslora"),
            "dora": config.switch("peft_use_dora"),
            "loftq": loftq,
            "options": _peft_options(config),
        },
    }
