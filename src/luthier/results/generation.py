"""Generating replies, in batches."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from luthier.model.root import Model


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    stop_tokens: Sequence[int],
    max_new_tokens: int,
    temperature: float = 0.0,
    **callbacks: Any,
) -> list[list[int]]:
    """Each prompt's continuation, through its stop token if it reaches one. Greedy at temperature 0."""
    width = max(map(len, prompts))
    if model.blueprint.context and not model.blueprint.ropes:
        max_new_tokens = min(max_new_tokens, model.blueprint.context - width)
    if max_new_tokens <= 0:
        return [[] for _ in prompts]
    tokens, mask = torch.zeros(2, len(prompts), width, dtype=torch.long)
    for row, prompt in enumerate(prompts):
        tokens[row, width - len(prompt) :], mask[row, width - len(prompt) :] = torch.tensor(list(prompt)), 1
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=list(stop_tokens) or None,
        pad_token_id=0,
        use_cache=True,
        **sampling,
    )
    network, was_training = model.transformer, model.training
    # The model's own settings, such as a repetition penalty, would otherwise fill in what is left unset.
    own_settings, network.generation_config = network.generation_config, settings
    model.eval()
    try:
        with torch.no_grad(), model.autocast(), model.using(model.paths._replace(tree=False)):
            output = network.generate(
                input_ids=tokens.to(model.device),
                attention_mask=mask.to(model.device),
                generation_config=settings,
                **callbacks,
            )
    finally:
        network.generation_config = own_settings
        model.train(was_training)
    replies = output[:, width:].tolist()
    return [
        reply[: next((at + 1 for at, token in enumerate(reply) if token in stop_tokens), None)] for reply in replies
    ]


def reply_text(model: Model, tokens: Sequence[int], stop_tokens: Sequence[int]) -> str:
    return model.blueprint.vocabulary.decode(tokens[:-1] if len(tokens) and tokens[-1] in stop_tokens else tokens)
