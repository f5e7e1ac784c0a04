"""The mask under which each node of a prefix tree sees only its ancestors: dense, or in sparse blocks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface, AttentionMaskInterface

from instar.models import sees_images

BACKEND = "instar_tree"
MIN_SPARSE_NODES = 1024  # a smaller tree is not worth a kernel's compilation
_BLOCK = 128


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
    return BlockMask.from_kv_blocks(
        needed.sum(-1).int(),
        needed.argsort(dim=-1, descending=True, stable=True).int(),
        BLOCK_SIZE=_BLOCK,
        mask_mod=_sees(ends, positions, window),
        seq_lengths=(count, count),
    )


def accept_block_masks(model: Any) -> bool:
    """Returns whether the kernel can take the model's heads."""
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
    if not isinstance(attention_mask, BlockMask):
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **settings)
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary positions leave them float32
    attend = _kernel(query.device.type)
    output = attend(query, key, value, block_mask=attention_mask, scale=settings.get("scaling"), enable_gqa=True)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(BACKEND, _attend)
AttentionMaskInterface.register(BACKEND, AttentionMaskInterface()["sdpa"])
