"""Attention in which each node of a prefix tree sees only itself and its ancestors.

The mask is either dense, or a list of blocks for FlexAttention. Both are made from the same three things:

- `subtree_ends` [nodes] and `positions` [nodes], which `Layout` describes;
- `window`, the number of positions that a sliding-window layer sees, or None for a layer that sees all.

Importing this module registers the attention backend `BACKEND` with Transformers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from instar.models.attention import attention_cap, capped_attention
from instar.models.settings import sees_images

BACKEND = "instar_tree"
MIN_SPARSE_NODES = 1024  # a smaller tree is not worth a kernel's compilation
_BLOCK = 128  # nodes along each side of a block of FlexAttention's mask
_CPU_BLOCK = 256  # nodes that gather their ancestors together, without FlexAttention
_MIN_SPARSE_HEAD_SIZE = 16  # FlexAttention's kernel takes no smaller heads
_NO_WINDOW = 2**30  # beyond any position


def dense_mask(
    subtree_ends: torch.Tensor, positions: torch.Tensor, window: int | None, dtype: torch.dtype
) -> torch.Tensor:
    """Returns an additive mask [1, 1, nodes, nodes]: 0 where the row's node sees the column's, and -inf elsewhere."""
    nodes = torch.arange(len(subtree_ends), device=subtree_ends.device)
    sees = _visibility_rule(subtree_ends, positions, window)
    visible = sees(0, 0, nodes[:, None], nodes)
    # Given a boolean mask, each layer would make and keep a float copy of its own.
    return torch.where(visible, 0.0, -torch.inf).to(dtype)[None, None]


def block_mask(subtree_ends: torch.Tensor, positions: torch.Tensor, window: int | None) -> BlockMask:
    """Returns FlexAttention's mask, which lists for each block of queries the blocks of keys that hold an ancestor.

    No tensor here has nodes² entries.
    """
    node_count = len(subtree_ends)
    padding = (0, -node_count % _BLOCK)  # up to a whole number of blocks
    subtree_ends = torch.nn.functional.pad(subtree_ends, padding)
    positions = torch.nn.functional.pad(positions, padding)

    # A block of keys is needed if it starts no later than the block of queries, and a subtree of it reaches that far.
    key_starts = torch.arange(0, node_count, _BLOCK, device=subtree_ends.device)  # [blocks]
    query_starts = key_starts[:, None]  # [blocks, 1]
    furthest_ends = subtree_ends.view(-1, _BLOCK).amax(1)  # [blocks]
    is_needed = (key_starts <= query_starts) & (query_starts < furthest_ends)  # [query blocks, key blocks]
    needed = is_needed.int()[None, None]  # the same for all rows and heads

    needed_counts = needed.sum(-1).int()
    needed_first = needed.argsort(dim=-1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(
        needed_counts,
        needed_first,
        BLOCK_SIZE=_BLOCK,
        mask_mod=_visibility_rule(subtree_ends, positions, window),
        seq_lengths=(node_count, node_count),
    )


def _visibility_rule(
    subtree_ends: torch.Tensor, positions: torch.Tensor, window: int | None
) -> Callable[..., torch.Tensor]:
    """Returns the function that says whether a query node sees a key node, in the form of FlexAttention's mask_mod."""
    # [nodes], the first position from which each node can no longer be seen
    window_ends = torch.full_like(positions, _NO_WINDOW) if window is None else positions + window

    def sees(row: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        in_subtree = (key <= query) & (query < subtree_ends[key])
        return in_subtree & (positions[query] < window_ends[key])

    return sees


def use_tree_attention(model: Any) -> None:
    """Makes the language model attend through `BACKEND`. A vision tower keeps its own attention."""
    model.set_attn_implementation({"text_config": BACKEND} if sees_images(model.config) else BACKEND)


def fits_sparse_kernel(model: Any) -> bool:
    """Returns whether FlexAttention's kernel can take the model's heads. Instar gives it no capped scores."""
    config = model.config.get_text_config()
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return head_size >= _MIN_SPARSE_HEAD_SIZE and not attention_cap(config)


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **settings: Any) -> Any:
    """Picks a kernel that suits the mask. This has the form of Transformers' attention functions.

    `query`, `key` and `value` are [rows, heads, nodes, head size]. The results are the output
    [rows, nodes, heads, head size], and None in place of the attention weights.
    """
    scale = settings.get("scaling")
    if cap := settings.get("softcap"):
        output = _attend_block_by_block(query, key, value, _additive(attention_mask, query), scale, cap)
    elif isinstance(attention_mask, BlockMask):
        output = _attend_sparsely(query, key, value, attention_mask, scale)
    elif query.is_cpu and _is_large_dense_mask(attention_mask):
        output = _attend_block_by_block(query, key, value, attention_mask, scale, cap=None)
    else:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **settings)
    return output.transpose(1, 2).contiguous(), None


def _additive(mask: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor:
    """Returns any of SDPA's masks as an additive one. It takes None for a causal mask, and booleans too."""
    if mask is None:
        length = query.shape[2]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=query.device).tril()
    return mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)


def _is_large_dense_mask(mask: torch.Tensor | None) -> bool:
    return mask is not None and mask.is_floating_point() and mask.shape[2] >= MIN_SPARSE_NODES


def _attend_sparsely(query: Any, key: Any, value: Any, mask: BlockMask, scale: float | None) -> torch.Tensor:
    # Under autocast, rotary positions leave queries and keys in float32.
    query = query.to(value.dtype)
    key = key.to(value.dtype)
    kernel = _flex_kernel(query.device.type)
    return kernel(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)


@functools.cache
def _flex_kernel(device_type: str) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True) if device_type == "cuda" else flex_attention


def _attend_block_by_block(
    query: Any, key: Any, value: Any, mask: torch.Tensor, scale: float | None, cap: float | None
) -> torch.Tensor:
    """Stands in for FlexAttention, which has no backward pass on CPUs. Capped scores take this way on any device."""
    outputs = []
    for block_query, block_mask_rows in zip(query.split(_CPU_BLOCK, 2), mask.split(_CPU_BLOCK, 2), strict=True):
        # Recomputed in the backward pass, or each block of each layer would keep its copy of keys, values and mask.
        output = checkpoint(
            _attend_to_visible, block_query, block_mask_rows, key, value, scale, cap, use_reentrant=False
        )
        outputs.append(output)
    return torch.cat(outputs, 2)


def _attend_to_visible(
    query: Any, mask: Any, key: Any, value: Any, scale: float | None, cap: float | None
) -> torch.Tensor:
    """Attends from a block of queries to only those keys that at least one of the queries sees."""
    is_visible = mask.flatten(0, 2).amax(0) > -torch.inf  # [nodes]
    visible = is_visible.nonzero()[:, 0]
    key = key.index_select(2, visible)
    value = value.index_select(2, visible)
    mask = mask.index_select(3, visible)
    if cap:
        return capped_attention(query, key, value, mask, scale, cap)
    return sdpa(query, key, value, mask, scale=scale, enable_gqa=True)


AttentionInterface.register(BACKEND, _attend)
AttentionMaskInterface.register(BACKEND, AttentionMaskInterface()["sdpa"])
