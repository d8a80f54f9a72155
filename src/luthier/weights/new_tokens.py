"""Growing the vocabulary, and noticing embedding rows that were never trained."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from luthier.data.chat.vocabulary import Vocabulary
from luthier.errors import InputError
from luthier.recipe.schema import BaseModelSpec

MOST_NEW_TOKENS = 1_000_000
ROWS_SAMPLED = 8192


def grow_tokenizer(tokenizer: Any, spec: BaseModelSpec, table_size: int) -> tuple[int, tuple[int, ...]]:
    """The size that the tables need, which is never smaller than they are, and the rows that are new."""
    before = len(tokenizer)
    tokenizer.add_tokens(list(spec.add_tokens))
    if spec.vocab_size:
        if not 0 <= spec.vocab_size - table_size <= MOST_NEW_TOKENS:
            allowed = f"from the model's {table_size:,} rows up to {MOST_NEW_TOKENS:,} more"
            cause = f"is the new total, {allowed}, but is {spec.vocab_size:,}."
            raise InputError("model.vocab_size", cause, key="model.vocab_size")
        # Every row gets a name, since PEFT and GGUF take the size of the tables from the tokenizer.
        tokenizer.add_tokens([f"<|code_{token}|>" for token in range(len(tokenizer), spec.vocab_size)])
    # Some tokenizers list a token beyond their own model's table; that alone is no reason to grow it.
    size = max(table_size, len(tokenizer)) if len(tokenizer) > before or spec.tokenizer else table_size
    return size, tuple(sorted({*range(before, len(tokenizer)), *range(table_size, size)}))


def _tables(network: Any) -> list[Tensor]:
    inputs, outputs = network.get_input_embeddings().weight, network.get_output_embeddings().weight
    per_layer = [each.weight for name, each in network.named_modules() if name.endswith("embed_tokens_per_layer")]
    grown = [table for table in per_layer if len(table) == len(inputs)]  # Gemma 4's, which Transformers grows too.
    return [inputs, *grown] if inputs is outputs else [inputs, outputs, *grown]


@torch.no_grad()
def grow_tables(network: Any, size: int, new_rows: Sequence[int]) -> None:
    """Add rows near the mean of the old, to take little probability, with noise that tells them apart."""
    known = min(new_rows, default=0)
    if size > network.get_input_embeddings().weight.shape[0]:
        network.resize_token_embeddings(size, mean_resizing=False)
    generator = torch.Generator().manual_seed(0)
    for table in _tables(network) if new_rows else ():
        if not table.is_meta:
            sample = table[: known : max(1, known // ROWS_SAMPLED)].float().cpu()
            noise = torch.randn(len(new_rows), table.shape[1], generator=generator, device="cpu")
            table[list(new_rows)] = (sample.mean(0) + 0.25 * sample.std(0) * noise).to(table)


@torch.no_grad()
def untrained_rows(network: Any, vocabulary: Vocabulary, used: Sequence[int]) -> list[int]:
    """Rows that no token names, or that are still near zero or nearly equal to another added token's."""
    table, tokenizer = network.get_input_embeddings().weight, vocabulary.tokenizer
    sample = table[:: max(1, len(table) // ROWS_SAMPLED)].float()
    spread, length = (sample - sample.mean(0)).norm(dim=1).median(), sample.norm(dim=1).median()
    added = [token for token in tokenizer.added_tokens_decoder if token < len(table)][:2048]
    suspects = sorted(set(added) & set(used))
    untrained = {token for token in used if token >= len(tokenizer)}
    if suspects:
        rows = table[suspects].float()
        twins = (torch.cdist(rows, table[added].float()) < 0.02 * spread).sum(1) > 1
        flagged = twins | (rows.norm(dim=1) < 0.05 * length)
        untrained |= {token for token, is_flagged in zip(suspects, flagged.tolist(), strict=True) if is_flagged}
    return sorted(untrained)
