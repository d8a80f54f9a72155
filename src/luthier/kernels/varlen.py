"""Packs in which nothing is shared, through FlashAttention's variable-length kernel. It exists only on CUDA."""

from typing import Any

import numpy as np
from torch import Tensor

from luthier.kernels.transfer import to_device
from luthier.kernels.tree import Tree


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, tree: Tree, window: int | None, scale: float) -> Tensor:
    """FlashAttention on whole rows: [1, heads, tokens, width] each, to [1, tokens, heads, width]."""
    from torch.nn.attention import varlen

    def row_edges() -> Tensor:
        edges = np.append(np.flatnonzero(tree.positions == 0), len(tree.positions))
        return to_device(edges.astype(np.int32), value.device)

    edges, longest = tree.once(("varlen", value.device), row_edges), int(tree.positions.max()) + 1
    # A window counts the query itself in Transformers, and only the keys before it here.
    reach = (window - 1 if window and window < longest else -1, 0)
    options: dict[str, Any] = {"scale": scale, "window_size": reach}
    options |= {"enable_gqa": True} if key.shape[1] != query.shape[1] else {}  # Older releases lack the argument.
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    output = varlen.varlen_attn(query, key, value, edges, edges, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output.unsqueeze(0)
