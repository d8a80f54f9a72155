"""Tiny random models and a tiny tokenizer."""

import string
from copy import deepcopy

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = "system user assistant Colour: red blue green the of and is what question answer number word yes no sky sea"
VOCABULARY = 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,  # Large enough that a wrong mask or position moves the loss.
    "bos_token_id": 1,
    "eos_token_id": 3,
    "pad_token_id": None,
}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 6,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 4,
    },
    "phi3": {},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.7},
    "cohere": {"logit_scale": 0.3},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
}
LOCAL_AND_GLOBAL = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
MISTRAL_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
MORE_ARCHITECTURES = {
    "qwen3_5_text": DELTA_NET,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_vl_text": {"head_dim": 8, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": 2 * LOCAL_AND_GLOBAL["layer_types"],
        "sliding_window": 5,
        "num_kv_shared_layers": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 5.0,
        "use_double_wide_mlp": True,
        "pad_token_id": 0,
    },
    "ministral": LOCAL_AND_GLOBAL | {"head_dim": 8},
    "ministral3": {"head_dim": 8, "rope_parameters": MISTRAL_YARN},
    "mistral4": {
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim"], 16),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 8),
    },
    "smollm3": {"no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        **{"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16},
    },
    "olmo3": LOCAL_AND_GLOBAL,
    "gpt_oss": LOCAL_AND_GLOBAL
    | {"head_dim": 8, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
MULTIMODAL = {
    "gemma3": ("gemma3_text", TOWER | {"image_size": 32}),
    "gemma4": ("gemma4_text", TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28}),
    "qwen3_vl": ("qwen3_vl_text", QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER),
    "paligemma": ("gemma", TOWER | {"image_size": 32}),
}
"""The text model and the vision tower of each."""


def make_tokenizer(template=CHATML, *, adds_bos=False, words=WORDS):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([words, *["Colour: red"] * 5], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", pad_token="<|im_end|>"
    )
    tokenizer.chat_template = template
    return tokenizer


def make_config(architecture, **changes):
    if architecture in MULTIMODAL:
        text, tower = MULTIMODAL[architecture]
        text = make_config(text, **changes)
        tied = text.to_dict().get("tie_word_embeddings", False)
        return AutoConfig.for_model(
            architecture, text_config=text.to_dict(), vision_config=dict(tower), tie_word_embeddings=tied
        )
    own = (ARCHITECTURES | MORE_ARCHITECTURES).get(architecture, {})
    return AutoConfig.for_model(architecture, **deepcopy(SIZES | own | changes))


def class_of_checkpoint(config):
    """The class that the makers of such a model save it from."""
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else AutoModelForCausalLM


def make_model(folder, architecture="llama", *, seed=0, tokenizer=None, dtype=torch.float32, **changes):
    config = make_config(architecture, **changes)
    torch.manual_seed(seed)
    network = class_of_checkpoint(config).from_config(config)
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.ndim == 1:  # Norms and biases start as ones and zeros, which hide mistakes.
                parameter += 0.1 * torch.randn_like(parameter)
    network.to(dtype).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


ENCODERS = ("bert", "mpnet", "roberta", "xlm-roberta", "distilbert", "deberta-v2", "modernbert")
TOPICS = {"fruit": "apple pear plum lime fig", "tool": "saw drill axe file nail", "bird": "owl hen crow dove swan"}


def make_encoder(folder, architecture="bert", *, seed=0, **changes):
    """Its tokenizer lower-cases, as most encoders' do, and spells a word that it does not know."""
    letters = string.ascii_lowercase + string.digits + string.punctuation
    special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
    pieces = [*special, *letters, *(f"##{each}" for each in letters), *" ".join([*TOPICS.values(), *TOPICS]).split()]
    backend = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    backend.decoder = decoders.WordPiece()
    names = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token", "mask_token"), special, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(folder)
    sizes = {"vocab_size": len(pieces), "hidden_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if architecture == "distilbert" else "intermediate_size": 52, "max_position_embeddings": 66}
    tokens = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
    torch.manual_seed(seed)
    network = AutoModel.from_config(
        AutoConfig.for_model(architecture, **sizes | tokens | {"initializer_range": 0.15} | changes)
    )
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.ndim == 1 or "relative_attention_bias" in name:
                parameter += (0.1 if parameter.ndim == 1 else 1) * torch.randn_like(parameter)
    network.save_pretrained(folder)
    return str(folder)
