"""Attention with soft-capped scores, as in Gemma 2. Transformers' SDPA backend leaves the cap out."""

from typing import Any

import torch


def attention_cap(config: Any) -> float | None:
    """Returns the bound on a model's attention scores, or None if it has none."""
    return getattr(config.get_text_config(), "attn_logit_softcapping", None)


def capped_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float | None, cap: float
) -> torch.Tensor:
    """Does what `scaled_dot_product_attention` does, with each score squeezed into the range from -cap to cap.

    Args:
        query: [rows, heads, queries, head size].
        key: [rows, key heads, keys, head size].
        value: [rows, key heads, keys, value size].
        mask: [rows, 1, queries, keys], or a shape that broadcasts to that. It is added to the capped scores.
        scale: multiplies the scores. By default, it is one over the root of the head size.
        cap: the bound.
    """
    repeats = query.shape[1] // key.shape[1]
    if repeats > 1:
        key = key.repeat_interleave(repeats, 1)
        value = value.repeat_interleave(repeats, 1)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = torch.tanh(query @ key.mT * (scale / cap)) * cap
    weights = (scores + mask).softmax(-1, dtype=torch.float32)
    return weights.to(value.dtype) @ value
