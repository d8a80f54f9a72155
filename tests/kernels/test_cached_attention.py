import numpy as np
import pytest
import torch

from luthier.kernels.cached_attention import CachedPass, KeyValues, Slab


@pytest.mark.parametrize("rows", [3, 16, 21])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_of_many_lengths_attend_to_their_own_tokens_alone(rows, dtype):
    torch.manual_seed(0)
    lengths = np.linspace(5, 170, rows).astype(int)
    queries, keys, values = (torch.randn(1, heads, rows, 16).to(dtype) for heads in (4, 2, 2))
    store = KeyValues(rows, 200)
    held = [each.normal_() for each in store.layer(0, keys.transpose(1, 2)[0], values.transpose(1, 2)[0])]
    slab = Slab(store, 0, np.zeros(rows, int), lengths, np.ones(rows, int))
    one_pass = CachedPass(torch.zeros(rows, dtype=torch.long), [slab], [], torch.arange(rows))
    outputs = one_pass.attend((queries, keys, values), None, 0.25, None)[0]
    for row, length in enumerate(lengths):
        seen = [
            torch.cat([old[row, :, :length], new[0, :, row, None]], 1).repeat_interleave(2, 0).double()
            for old, new in zip(held, (keys, values), strict=True)
        ]
        expected = (queries[0, :, row, None].double() @ seen[0].mT * 0.25).softmax(-1) @ seen[1]
        assert torch.allclose(outputs[row].double(), expected[:, 0], atol=1e-5 if dtype == torch.float32 else 0.03)
