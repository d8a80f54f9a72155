"""Generating replies, in batches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from luthier.data.chat.vocabulary import Vocabulary
from luthier.model.root import Model

CACHED_TOKENS = {"cpu": 8192, "mps": 8192, "cuda": 32768}


def _room(model: Model, prompt_length: int, max_new_tokens: int) -> int:
    """How many new tokens fit. Learned positions end at the context's length; rotary ones go on."""
    context = None if model.blueprint.ropes else model.blueprint.context
    return min(max_new_tokens, context - prompt_length) if context else max_new_tokens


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
    max_new_tokens = _room(model, width, max_new_tokens)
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
    if model.sharded:
        model.unshard()  # type: ignore[operator]
    try:
        with torch.no_grad(), model.autocast(), model.using(model.paths._replace(tree=False, compiled=False)):
            output = network.generate(
                input_ids=tokens.to(model.device),
                attention_mask=mask.to(model.device),
                generation_config=settings,
                **callbacks,
            )
    finally:
        network.generation_config = own_settings
        if model.sharded:
            model.reshard()  # type: ignore[operator]
        model.train(was_training)
    replies = output[:, width:].tolist()
    return [
        reply[: next((at + 1 for at, token in enumerate(reply) if token in stop_tokens), None)] for reply in replies
    ]


def generate_in_batches(
    model: Model,
    prompts: Sequence[Sequence[int]],
    stop_tokens: Sequence[int],
    max_new_tokens: int,
    progress: Callable[[int], None] | None = None,
    temperature: float = 0.0,
) -> list[list[int]]:
    """Each prompt's continuation. Prompts of similar length go together, so that the cache stays small."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    replies: dict[int, list[int]] = {}
    while order:
        count = max(1, CACHED_TOKENS[model.device.type] // (len(prompts[order[0]]) + max_new_tokens))
        # A prompt near the end of the context must not cut the shorter prompts' replies too.
        rooms = [_room(model, len(prompts[index]), max_new_tokens) for index in order[:count]]
        count = rooms.count(rooms[0])
        batch, order = order[:count], order[count:]
        answered = generate(model, [prompts[index] for index in batch], stop_tokens, max_new_tokens, temperature)
        replies |= zip(batch, answered, strict=True)
        if progress:
            progress(len(replies))
    return [replies[index] for index in range(len(prompts))]


def reply_text(vocabulary: Vocabulary, tokens: Sequence[int], stop_tokens: Sequence[int]) -> str:
    return vocabulary.decode(tokens[:-1] if len(tokens) and tokens[-1] in stop_tokens else tokens)
