"""The mask under which each node of a prefix tree sees only its ancestors: dense, or in sparse blocks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from instar.models.loading import sees_images

BACKEND = "instar_tree"
MIN_SPARSE_NODES = 1024  # a smaller tree is not worth a kernel's compilation
_BLOCK, _CPU_BLOCK = 128, 256


def dense_mask(ends: torch.Tensor, positions: torch.Tensor, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    nodes = torch.arange(len(ends), device=ends.device)
    visible = _sees(ends, positions, window)(0, 0, nodes[:, None], nodes)
    # Given a boolean mask, each layer would make and keep a float copy of its own.
    return torch.where(visible, 0.0, -torch.inf).to(dtype)[None, None]


def block_mask(ends: torch.Tensor, positions: torch.Tensor, window: int | None) -> BlockMask:
    """Lists, for each block of nodes, the blocks that hold an ancestor of one. Nothing here has nodes² entries."""
    count = len(ends)
    ends, positions = (torch.nn.functional.pad(vector, (0, -count % _BLOCK)) for vector in (ends, positions))
    starts = torch.arange(0, count, _BLOCK, device=ends.device)
    needed = ((starts <= starts[:, None]) & (starts[:, None] < ends.view(-1, _BLOCK).amax(1))).int()[None, None]
    counts, indexes = needed.sum(-1).int(), needed.argsort(dim=-1, descending=True, stable=True).int()
    sees = _sees(ends, positions, window)
    return BlockMask.from_kv_blocks(counts, indexes, BLOCK_SIZE=_BLOCK, mask_mod=sees, seq_lengths=(count, count))


def use_tree_attention(model: Any) -> bool:
    """Returns whether the block-sparse kernel can take the model's heads."""
    config = model.config.get_text_config()
    model.set_attn_implementation({"text_config": BACKEND} if sees_images(model.config) else BACKEND)
    return (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) >= 16


def _sees(ends: torch.Tensor, positions: torch.Tensor, window: int | None) -> Callable[..., torch.Tensor]:
    reach = torch.full_like(positions, 2**30) if window is None else positions + window
    return lambda _, __, node, other: (other <= node) & (node < ends[other]) & (positions[node] < reach[other])


@functools.cache
def _kernel(device: str) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True) if device == "cuda" else flex_attention


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **settings: Any) -> Any:
    mask, scale = attention_mask, settings.get("scaling")
    if isinstance(mask, BlockMask):
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary positions leave them float32
        output = _kernel(query.device.type)(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)
    elif query.is_cpu and mask is not None and mask.is_floating_point() and mask.shape[2] >= MIN_SPARSE_NODES:
        blocks = zip(query.split(_CPU_BLOCK, 2), mask.split(_CPU_BLOCK, 2), strict=True)
        # Recomputed, or each block of each layer would keep its copy of keys, values and mask.
        attend = functools.partial(checkpoint, _attend_to_visible, use_reentrant=False, scale=scale, enable_gqa=True)
        output = torch.cat([attend(*block, key, value) for block in blocks], 2)
    else:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **settings)
    return output.transpose(1, 2).contiguous(), None


def _attend_to_visible(query: Any, mask: Any, key: Any, value: Any, **options: Any) -> torch.Tensor:
    """FlexAttention has no backward pass on CPUs. There, a block of nodes gathers the ancestors that it has."""
    seen = (mask.flatten(0, 2).amax(0) > -torch.inf).nonzero()[:, 0]
    return sdpa(query, key.index_select(2, seen), value.index_select(2, seen), mask.index_select(3, seen), **options)


AttentionInterface.register(BACKEND, _attend)
AttentionMaskInterface.register(BACKEND, AttentionMaskInterface()["sdpa"])
