"""A small random model to try things on, so that nothing is downloaded."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from luthier.hardware.world import World
from luthier.model.building import build_model
from luthier.model.root import Model
from luthier.recipe.resolved import ResolvedRuntime, resolve, resolve_data
from luthier.recipe.schema import BaseModelSpec, Recipe
from luthier.weights.blueprint import read_blueprint

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,  # One that every attention kernel has.
    "initializer_range": 0.05,  # Large enough that a wrong mask moves the logits.
}


def write_specimen(folder: Path, architecture: str) -> Path:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SIZES)).save_pretrained(folder)
    return folder


def load_specimen(folder: Path, method: str, runtime: ResolvedRuntime, device: torch.device) -> Model:
    asked = Recipe(model=BaseModelSpec(name=str(folder))).replace(method=method)
    blueprint = read_blueprint(asked.model)
    recipe = resolve(asked, resolve_data(asked.data, None), blueprint.width, 100, "text").replace(runtime=runtime)
    return build_model(recipe, blueprint, World(device))[0]
