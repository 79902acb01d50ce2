"""Infinities planted in the arguments of attention, for the tests of every template."""

import torch

CASES = ("in a key", "in a hidden key", "in the mask", "all over a row of the mask", "in the last key")


def workload_text(case, queries, keys, dtype):
    masking = {"in a key": "", "in the last key": ",causal=true" * (queries > 1)}.get(case, ",mask=full")
    return f"attention:batch=1,heads=2,kv_heads=1,queries={queries},keys={keys},dim=64,dtype={dtype}{masking}"


def plant(case, arguments):
    """Of the queries, the first head's get a score of minus infinity from the key, and the second head's plus."""
    q, k, _, mask, *_ = arguments
    q[:, 0, :, 5], q[:, 1, :, 5] = -1, 1
    if case in ("in a key", "in a hidden key"):
        k[:, :, 3, 5] = torch.inf
    if case == "in the last key":
        k[:, :, min(q.shape[2], k.shape[2]) - 1, 5] = torch.inf
    if case == "in a hidden key":
        mask[..., 3] = -torch.inf
    if case == "in the mask":
        mask[..., 0, 3], mask[..., 1:, 4] = torch.inf, -torch.inf
    if case == "all over a row of the mask":
        mask[..., 0, :] = -torch.inf


def assert_as_on_a_gpu_where_finite(ours, arguments):
    """A GPU gives NaN for a score of plus infinity, as a CPU does in float32, which stands in for it."""
    q, k, v, mask, causal, scale = (x.float() if torch.is_tensor(x) and not x.is_cuda else x for x in arguments)
    k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    assert expected.isfinite().any()
    assert_as_expected_where_finite(ours, expected)


def assert_as_expected_where_finite(ours, expected):
    is_finite = expected.isfinite()
    torch.testing.assert_close(ours.float()[is_finite], expected.float()[is_finite], rtol=2e-2, atol=2e-2)
