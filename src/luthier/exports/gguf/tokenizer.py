"""A tokenizer, in llama.cpp's terms. It knows pre-tokenizers only by name, so an unknown one is refused."""

import json
import re
from typing import Any

from luthier.data.chat.vocabulary import Vocabulary
from luthier.generation.prompting import Prompting, adds_start

_CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_PUNCTUATION_AND_SPACE = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITS = {
    _CONTRACTIONS_AND_WORDS + r"\p{N}{1,3}" + _PUNCTUATION_AND_SPACE: "llama-bpe",
    _CONTRACTIONS_AND_WORDS + r"\p{N}" + _PUNCTUATION_AND_SPACE: "qwen2",
}
SENTENCEPIECE = "sentencepiece"
PHI3_TOKENS = {"<s>", "</s>", "<unk>", "<|endoftext|>"}


def _rules(vocabulary: Vocabulary) -> dict[str, Any]:
    return dict(json.loads(vocabulary.backend.to_str())) if vocabulary.backend is not None else {"model": {}}


def _steps(rules: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    step = rules.get(stage) or {"type": "Sequence"}
    return list(step.get("pretokenizers") or step.get("normalizers") or []) if step["type"] == "Sequence" else [step]


def kind_of(vocabulary: Vocabulary) -> str | None:
    rules = _rules(vocabulary)
    if rules["model"].get("type") != "BPE":
        return None
    steps = _steps(rules, "pre_tokenizer")
    if not steps or steps[-1]["type"] != "ByteLevel":
        return SENTENCEPIECE if rules["model"].get("byte_fallback") else None
    if steps[-1].get("add_prefix_space"):
        return None
    if steps[-1].get("use_regex", True):
        digits_apart = len(steps) == 2 and steps[0]["type"] == "Digits" and steps[0]["individual_digits"]
        return "gpt-2" if len(steps) == 1 else "smollm" if digits_apart else None
    pattern = steps[0].get("pattern", {}).get("Regex", "") if len(steps) == 2 else ""
    if r"\p{Lu}\p{Lt}" in pattern:  # Words are split where their case changes.
        has_contractions, digits_apart = "'re" in pattern, r"|\p{N}|" in pattern
        is_gpt_4o = has_contractions and r"|\p{N}{1,3}|" in pattern
        return "gpt-4o" if is_gpt_4o else "tekken" if digits_apart and not has_contractions else None
    # Llama 3 takes a word that is in the vocabulary whole. Phi-4 and Granite 4 split as it does, but merge as usual.
    kind = SPLITS.get(pattern)
    return "dbrx" if kind == "llama-bpe" and not rules["model"].get("ignore_merges") else kind


def telling_name(name: str, vocabulary: Vocabulary) -> str:
    """The model's name in the file. llama.cpp drops spaces after control tokens exactly if it contains "phi3"."""
    added = vocabulary.tokenizer.added_tokens_decoder.values()
    if any(token.rstrip for token in added) and set(vocabulary.tokenizer.get_vocab()) >= PHI3_TOKENS:
        return f"{name} (phi3)"
    return re.sub(r"(?i)(phi)-?(3)", r"\1 \2", name)


def _space_before_text(rules: dict[str, Any], prompting: Prompting) -> bool:
    """Whether llama.cpp should add a space before text. It does so after every control token or never."""
    schemes = [step.get("prepend_scheme") for step in _steps(rules, "pre_tokenizer")]
    prepends = any(step["type"] == "Prepend" for step in _steps(rules, "normalizer"))
    return prepends or "always" in schemes or ("first" in schemes and prompting.style != "chat")


def describe(writer: Any, vocabulary: Vocabulary, prompting: Prompting, gguf: Any) -> None:
    tokenizer, rules, kind, types = vocabulary.tokenizer, _rules(vocabulary), kind_of(vocabulary), gguf.TokenType
    names = {token: text for text, token in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder

    def type_of(token: int) -> Any:
        if token not in names:
            return types.UNUSED
        if kind == SENTENCEPIECE and re.fullmatch(r"<0x[0-9A-F]{2}>", names[token]):
            return types.BYTE
        # Gemma adds runs of spaces as tokens. llama.cpp would print those of a user-defined one as they are stored.
        if token in added and not (kind == SENTENCEPIECE and set(names[token]) == {"▁"}):
            return types.CONTROL if added[token].special or token in prompting.stop_tokens else types.USER_DEFINED
        return types.NORMAL

    texts = [names.get(token, f"[PAD{token}]") for token in range(vocabulary.size)]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in rules["model"]["merges"]]
    writer.add_token_list(texts)
    writer.add_token_types([type_of(token) for token in range(vocabulary.size)])
    if kind == SENTENCEPIECE:
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, 1e9)) for text in texts])
        writer.add_add_space_prefix(_space_before_text(rules, prompting))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(kind)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    stops = prompting.stop_tokens
    specials = {"bos": tokenizer.bos_token_id, "unk": tokenizer.unk_token_id, "pad": tokenizer.pad_token_id}
    for role, token in (specials | dict(zip(("eos", "eot"), stops, strict=False))).items():
        if token is not None and token < vocabulary.size:
            getattr(writer, f"add_{role}_token_id")(token)
    writer.add_add_bos_token(adds_start(vocabulary, prompting))
    writer.add_add_eos_token(False)
