"""What can be known about a model without loading its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

from luthier.data.vocabulary import Vocabulary
from luthier.errors import InputError, first_line
from luthier.recipe.schema import BaseModelSpec


@dataclass
class Blueprint:
    spec: BaseModelSpec
    config: Any
    vocabulary: Vocabulary

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def width(self) -> int:
        return int(getattr(self.text_config, "hidden_size", None) or 1024)

    @property
    def ropes(self) -> list[dict[str, Any]]:
        """The RoPE settings: none, one, or one for each kind of layer."""
        parameters = getattr(self.text_config, "rope_parameters", None) or {}
        return (
            [parameters]
            if "rope_type" in parameters
            else [each for each in parameters.values() if isinstance(each, dict)]
        )

    @property
    def context(self) -> int | None:
        length = getattr(self.text_config, "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def rope_changes_above(self) -> int | None:
        """The length beyond which RoPE depends on the longest position in a forward pass."""
        for rope in self.ropes:
            if rope.get("rope_type") == "longrope":
                return rope.get("original_max_position_embeddings") or self.context
            if rope.get("rope_type") == "dynamic":
                return self.context
        return None

    @property
    def revision(self) -> str | None:
        return getattr(self.config, "_commit_hash", None) or self.spec.revision


def _cannot_load(name: str, what: str, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(
            f"{name}: needs code from its repository. If you trust it: --set model.trust_remote_code=true"
        )
    if Path(name).exists():
        return InputError(
            f"{name}: its {what} cannot be loaded ({first_line(error)}). Name a Transformers model's folder."
        )
    return InputError(
        f"{name}: is no folder here, and its {what} could not be fetched from the Hub ({first_line(error)}). "
        "Check the name and the connection; a gated or private model needs HF_TOKEN."
    )


def read_blueprint(spec: BaseModelSpec) -> Blueprint:
    options = {"revision": spec.revision, "trust_remote_code": False}
    try:
        config = AutoConfig.from_pretrained(spec.name, **options)
    except Exception as error:  # The Hub client, the JSON parser and each config class raise their own.
        raise _cannot_load(spec.name, "config", error) from None
    if (
        type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        or config.is_encoder_decoder
        or (getattr(config, "is_decoder", True) is False and "Masked" in str(config.architectures))
    ):
        raise InputError(f"{spec.name}: is a {config.model_type} model, not a causal language model. Pick another.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(spec.name, **options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise OSError("it has no tokenizer files")
    except Exception as error:
        raise _cannot_load(spec.name, "tokenizer", error) from None
    return Blueprint(spec, config, Vocabulary(tokenizer, config.get_text_config().vocab_size))
