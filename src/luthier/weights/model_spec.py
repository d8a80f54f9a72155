"""What can be known about a model without loading its weights."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.utils.hub import cached_file

from luthier.data.chat.prompt_template import load_chat_template
from luthier.data.chat.saved_template import own_template
from luthier.data.chat.vision import FAMILIES, PictureVocabulary, Vision
from luthier.data.chat.vocabulary import TextBytes, Vocabulary
from luthier.errors import InputError, did_you_mean, first_line, hub_refusal
from luthier.recipe.schema import BaseModelSpec
from luthier.storage import model_fingerprint, read_json
from luthier.weights.new_tokens import grow_tokenizer
from luthier.weights.origin import cached_folder, hub_adapter, must_use_cache, resolve_origin
from luthier.weights.towers import auto_class, can_stand_for_whole, is_encoder, is_multimodal

WIDENED_FORMATS = ("fp8", "mxfp4")
"""Quantized checkpoints that have no backward pass, and that Transformers can load as plain weights."""
RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}
WINDOW_FILE, LONGEST_WINDOW = "sentence_bert_config.json", 2048
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


@dataclass
class ModelSpec:
    source: BaseModelSpec
    config: Any
    """The base model's, before any growth of the vocabulary."""
    vocabulary: Vocabulary
    revision: str | None = None
    """The Hub commit."""
    new_rows: tuple[int, ...] = ()
    """Embedding rows for tokens that the base model has never seen."""
    is_offline: bool = False
    """The Hub does not answer, so its cache is used as it is."""

    @property
    def is_encoder(self) -> bool:
        return isinstance(self.vocabulary, TextBytes)

    @property
    def vision(self) -> Vision | None:
        return self.vocabulary.vision if isinstance(self.vocabulary, PictureVocabulary) else None

    @property
    def positions(self) -> int | None:
        """Those that an encoder can use. RoBERTa has 514, and begins with the third."""
        return self.context and self.context - self.context % 8

    @cached_property
    def window(self) -> int:
        """The most tokens that an encoder reads at once. A sentence encoder may have been trained on fewer."""
        stated = (read_json(each).get("max_seq_length") for each in self._fetched(self.source.name, [WINDOW_FILE]))
        return min(filter(None, [*stated, self.positions, self.vocabulary.tokenizer.model_max_length, LONGEST_WINDOW]))

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @cached_property
    def layers(self) -> list[Any]:
        """Each layer's config. Where a setting differs by layer, reading it from `text_config` raises."""
        config = self.text_config
        if getattr(config, "is_heterogeneous", False):
            return list(config.per_layer_config)
        return [config] * (getattr(config, "num_hidden_layers", None) or 1)

    def largest(self, *names: str) -> int:
        """The first of these settings that the model has, in the layer where it is largest. 0 without any."""
        for name in names:
            settings = [getattr(layer, name, None) for layer in self.layers]
            values = [each for one in settings for each in (one if isinstance(one, list) else [one])]
            if found := max((each for each in values if isinstance(each, int)), default=0):
                return found
        return 0

    @property
    def has_recurrent_layers(self) -> bool:
        return bool(RECURRENT_LAYERS & set(getattr(self.text_config, "layer_types", None) or ()))

    @property
    def has_attention_sinks(self) -> bool:
        return bool(self.text_config.model_type == "gpt_oss")

    @property
    def width(self) -> int:
        return int(getattr(self.text_config, "hidden_size", None) or 1024)

    @property
    def heads(self) -> int:
        return self.largest("num_attention_heads") or 1

    @property
    def key_heads(self) -> int:
        return self.largest("num_key_value_heads") or self.heads

    @property
    def head_width(self) -> int:
        return self.largest("head_dim") or self.width // self.heads

    @property
    def cached_per_token(self) -> int:
        """The numbers in a token's keys and values."""
        return 2 * len(self.layers) * self.key_heads * self.head_width

    @property
    def experts_per_token(self) -> int:
        return self.largest("num_experts_per_tok", "top_k_experts")

    @property
    def ropes(self) -> list[dict[str, Any]]:
        """The RoPE settings: none, one, or one for each kind of layer."""
        parameters = getattr(self.text_config, "rope_parameters", None) or {}
        if "rope_type" in parameters:
            return [parameters]
        return [each for each in parameters.values() if isinstance(each, dict)]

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
    def stored_quantization(self) -> dict[str, Any]:
        stored = getattr(self.config, "quantization_config", None) or {}
        return stored if isinstance(stored, dict) else stored.to_dict()

    @property
    def is_widened(self) -> bool:
        return self.stored_quantization.get("quant_method") in WIDENED_FORMATS

    @property
    def is_quantized(self) -> bool:
        """Whether the checkpoint is quantized, and stays so once it is loaded."""
        return bool(self.stored_quantization) and not self.is_widened

    def loads_text_alone(self, network: Any) -> bool:
        return is_multimodal(self.config) and can_stand_for_whole(network)

    @property
    def folder(self) -> Path:
        """Where the base model's files are, as far as they have been downloaded."""
        return cached_folder(self.source.name, self.revision) or Path(self.source.name)

    def _fetched(self, source: str, names: Sequence[str]) -> list[Path]:
        found = []
        for name in names:
            with suppress(OSError):  # It has no such file, or the Hub cannot be reached.
                revision = self.revision if source == self.source.name else None
                found.append(cached_file(source, name, revision=revision, local_files_only=self.is_offline))
        return [Path(path) for path in found if path]

    @cached_property
    def sentencepiece_files(self) -> list[Path]:
        source, rules = self.source.tokenizer or self.source.name, getattr(self.vocabulary.backend, "model", None)
        may_have_one = Path(source).is_dir() or getattr(rules, "byte_fallback", True)
        return self._fetched(source, ["tokenizer.model"] if may_have_one else [])

    @cached_property
    def processor_files(self) -> list[Path]:
        """The settings for images and sound, without which a server refuses a multimodal model."""
        return self._fetched(_own_processor(self.source) or self.source.name, PROCESSOR_FILES)

    def with_chat_template(self, path: str | None) -> "ModelSpec":
        """The same model with a Jinja file as its chat template, which is then saved with the output."""
        return replace(self, vocabulary=self.vocabulary.with_chat_template(load_chat_template(path))) if path else self

    def with_picture_size(self, size: int) -> "ModelSpec":
        assert isinstance(self.vocabulary, PictureVocabulary)
        vocabulary = replace(self.vocabulary, vision=replace(self.vocabulary.vision, size=size))
        return replace(self, source=self.source.replace(picture_size=size), vocabulary=vocabulary)

    def fingerprint(self) -> str:
        """A digest that changes when the weights that a run starts from do."""
        return model_fingerprint([self.source.name, self.source.start_from], self.revision)


def _cannot_load(name: str, what: str, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        cause = "needs code from its repository."
        return InputError(name, cause, "If you trust it: --set model.trust_remote_code=true")
    if Path(name).exists():
        cause = f"its {what} cannot be loaded ({first_line(error)})."
        return InputError(name, cause, "Name a Transformers model's folder.")
    if refusal := hub_refusal(error, name, "model"):
        return refusal
    cause = f"is no folder here, and its {what} could not be fetched from the Hub ({first_line(error)})."
    return InputError(name, cause, "Check the name and the connection; a gated or private model needs HF_TOKEN.")


def _rope_scaling(value: Any, own: dict[str, Any]) -> dict[str, Any]:
    """The checked RoPE scaling. Transformers would only warn of mistakes, or run without scaling."""
    rope = dict(value) if isinstance(value, dict) else {"rope_type": value or "default"}
    kind, kinds = rope.pop("type", None), ["default", *ROPE_INIT_FUNCTIONS]
    if kind is None and "rope_type" not in rope and own.get("rope_type", "default") != "default":
        rope = own | rope  # A change to the scaling that the model has already.
    rope = {"rope_type": kind} | rope
    if rope["rope_type"] not in kinds:
        cause = f"its type is {rope['rope_type']!r}."
        raise InputError("model.config.rope_scaling", cause, f"Set one of: {', '.join(kinds)}.", key="model.config")
    needs_factor = rope["rope_type"] in ("linear", "dynamic", "llama3") or rope.get("factor") is not None
    if needs_factor and type(rope.get("factor")) not in (int, float):
        cause = f"its factor is {rope.get('factor')!r}."
        raise InputError("model.config.rope_scaling", cause, "Set a number, such as 2.0.", key="model.config")
    return rope


def _changed(config: Any, changes: dict[str, Any]) -> Any:
    """The config with the changes, built anew so that its own checks and derived values apply."""
    if not changes:
        return config
    text = config.get_text_config()
    settings = text.to_dict()
    for key, value in changes.items():
        if key in ("rope_scaling", "rope_theta") and isinstance(settings.get("rope_parameters"), dict):
            # Where layers differ, scaling is for those that see the whole context.
            rope = settings["rope_parameters"].get("full_attention", settings["rope_parameters"])
            rope.update({"rope_theta": value} if key == "rope_theta" else _rope_scaling(value or None, rope))
        elif key in settings or hasattr(text, key):
            settings[text.attribute_map.get(key, key)] = value
        else:
            cause = "this model has no such setting."
            raise InputError(f"model.config.{key}", cause, did_you_mean(key, settings), key="model.config")
    try:
        changed = type(text).from_dict(settings)
    except Exception as error:  # Each config class validates in its own way.
        cause = f"{' '.join(str(error).split())[:300]}."
        raise InputError("model.config", cause, "Correct that setting.", key="model.config") from None
    changed.name_or_path = text.name_or_path
    if text is config:
        return changed
    config.text_config = changed
    return config


def _forget_hub_kernels(config: Any) -> None:
    """A config.json can name a kernel, which Transformers would fetch from the Hub and run. Its own give the same."""
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for name in ("_attn_implementation_internal", "_experts_implementation_internal"):
            if getattr(part, name, None) not in (None, "eager", "sdpa"):
                setattr(part, name, None)


def _own_processor(spec: BaseModelSpec) -> str | None:
    """The adapter's folder, if it says how its pictures were sized."""
    has_one = spec.start_from and any(Path(spec.start_from, name).is_file() for name in PROCESSOR_FILES)
    return spec.start_from if has_one else None


def read_model_spec(spec: BaseModelSpec) -> ModelSpec:
    spec = resolve_origin(spec)
    is_offline = must_use_cache(spec.name, spec.revision)
    options = {"trust_remote_code": spec.trust_remote_code, "local_files_only": is_offline}
    try:
        config = AutoConfig.from_pretrained(spec.name, revision=spec.revision, **options)
    except Exception as error:  # The Hub client, the JSON parser and each config class raise their own.
        if not Path(spec.name).exists() and not spec.start_from and (adapter := hub_adapter(spec.name, spec.revision)):
            return read_model_spec(spec.replace(name=adapter))
        raise _cannot_load(spec.name, "config", error) from None
    if auto_class(config) is None:
        raise InputError(
            spec.name,
            f"is a {config.model_type} model, which is neither a causal language model nor an encoder.",
            "Pick another.",
        )
    _forget_hub_kernels(config)
    config, source = _changed(config, spec.config), spec.tokenizer or spec.name
    cached = cached_folder(spec.name, spec.revision)
    revision = None if Path(spec.name).is_dir() else cached.name if cached else spec.revision
    if is_encoder(config):
        options["split_special_tokens"] = True  # A [SEP] that a user has typed stays text.
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision if source == spec.name else None, **options)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise OSError("it has no tokenizer files")
    except Exception as error:
        raise _cannot_load(source, "tokenizer", error) from None
    if is_encoder(config):
        return ModelSpec(spec, config, TextBytes(tokenizer), revision, is_offline=is_offline)
    tokenizer.chat_template = own_template(tokenizer.chat_template)
    size, new_rows = grow_tokenizer(tokenizer, spec, config.get_text_config().vocab_size)
    vocabulary = Vocabulary(tokenizer, size)
    if family := FAMILIES.get(config.model_type):
        own = _own_processor(spec)
        loading = options | {"revision": None if own else revision}
        vision = family(config, own or spec.name, loading, spec.picture_size, spec.picture_ratio)
        vocabulary = PictureVocabulary(tokenizer, size, vocabulary.has_own_template, vision=vision)
    return ModelSpec(spec, config, vocabulary, revision, new_rows, is_offline)
