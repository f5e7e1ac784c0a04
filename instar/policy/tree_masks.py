"""Attention in which each node of a prefix tree sees only itself and its ancestors.

A small tree has a dense mask. A large one has a list of blocks for FlexAttention, or else a compact mask.
All are made from the same three things:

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
from instar.policy.tree_attention import attend_to_ancestors

BACKEND = "instar_tree"
MIN_SPARSE_NODES = {"cpu": 256, "cuda": 1024}  # below, a dense mask is quicker, and needs no kernel compiled
NEED_DENSE_MASKS = {"doge"}  # families whose layers read the mask themselves
_BLOCK = 128  # nodes along each side of a block of FlexAttention's mask
_GATHER_BLOCK = 256  # nodes that gather their ancestors together
_MIN_SPARSE_HEAD_SIZE = 16  # FlexAttention's kernel takes no smaller heads
_NO_WINDOW = 2**30  # beyond any position

MaskRows = Callable[[slice], torch.Tensor]  # which keys these queries see: booleans [rows, 1, queries, nodes]


def dense_mask(
    subtree_ends: torch.Tensor, positions: torch.Tensor, window: int | None, dtype: torch.dtype
) -> torch.Tensor:
    """Returns an additive mask [1, 1, nodes, nodes]: 0 where the row's node sees the column's, and -inf elsewhere."""
    nodes = torch.arange(len(subtree_ends), device=subtree_ends.device)
    sees = _visibility_rule(subtree_ends, positions, _window_ends(positions, window))
    visible = sees(0, 0, nodes[:, None], nodes)
    # Given a boolean mask, each layer would make and keep a float copy of its own.
    return torch.where(visible, 0.0, -torch.inf).to(dtype)[None, None]


def compact_mask(subtree_ends: torch.Tensor, positions: torch.Tensor, window: int | None) -> torch.Tensor:
    """Returns integers [1, 1, 3, nodes] that only `BACKEND` can read: subtree ends, positions and window ends.

    Transformers hands a tensor of four dimensions on to the attention function as it is.
    """
    return torch.stack([subtree_ends, positions, _window_ends(positions, window)])[None, None]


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
        mask_mod=_visibility_rule(subtree_ends, positions, _window_ends(positions, window)),
        seq_lengths=(node_count, node_count),
    )


def _window_ends(positions: torch.Tensor, window: int | None) -> torch.Tensor:
    """Returns the first position from which each node can no longer be seen: [nodes]."""
    return torch.full_like(positions, _NO_WINDOW) if window is None else positions + window


def _visibility_rule(
    subtree_ends: torch.Tensor, positions: torch.Tensor, window_ends: torch.Tensor
) -> Callable[..., torch.Tensor]:
    """Returns the function that says whether a query node sees a key node, in the form of FlexAttention's mask_mod."""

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
    cap = settings.get("softcap")
    if isinstance(attention_mask, BlockMask):
        kernel = _flex_kernel(query.device.type)
        output = kernel(*_in_one_dtype(query, key, value), block_mask=attention_mask, scale=scale, enable_gqa=True)
    elif attention_mask is not None and attention_mask.dtype == torch.int64:
        output = _attend_compactly(query, key, value, attention_mask, scale, cap)
    elif cap:
        output = _attend_block_by_block(query, key, value, _rows_of_sdpa_mask(attention_mask, query), scale, cap)
    else:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **settings)
    return output.transpose(1, 2).contiguous(), None


def _in_one_dtype(query: Any, key: Any, value: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Under autocast, rotary positions leave queries and keys in float32."""
    return query.to(value.dtype), key.to(value.dtype), value


@functools.cache
def _flex_kernel(device_type: str) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True) if device_type == "cuda" else flex_attention


def _attend_compactly(
    query: Any, key: Any, value: Any, mask: torch.Tensor, scale: float | None, cap: float | None
) -> torch.Tensor:
    """Stands in for FlexAttention, which has no backward pass on CPUs."""
    subtree_ends, positions, window_ends = mask[0, 0]
    fits_flash_kernel = query.is_cpu and not cap and query.shape[-1] == value.shape[-1]
    if fits_flash_kernel and window_ends.min() > positions.max():  # no window hides anything
        return attend_to_ancestors(*_in_one_dtype(query, key, value), subtree_ends, scale)

    nodes = torch.arange(len(subtree_ends), device=query.device)
    sees = _visibility_rule(subtree_ends, positions, window_ends)

    def mask_rows(queries: slice) -> torch.Tensor:
        return sees(0, 0, nodes[queries, None], nodes)[None, None]

    return _attend_block_by_block(query, key, value, mask_rows, scale, cap)


def _rows_of_sdpa_mask(mask: torch.Tensor | None, query: torch.Tensor) -> MaskRows:
    """SDPA's mask is boolean or additive, or None for a causal one."""
    nodes = torch.arange(query.shape[2], device=query.device)

    def mask_rows(queries: slice) -> torch.Tensor:
        if mask is None:
            return (nodes <= nodes[queries, None])[None, None]
        return mask[:, :, queries] == 0 if mask.is_floating_point() else mask[:, :, queries]

    return mask_rows


def _attend_block_by_block(
    query: Any, key: Any, value: Any, mask_rows: MaskRows, scale: float | None, cap: float | None
) -> torch.Tensor:
    """Serves any mask, with or without capped scores, on any device."""
    outputs = []
    for start in range(0, query.shape[2], _GATHER_BLOCK):
        queries = slice(start, start + _GATHER_BLOCK)
        attend = functools.partial(_attend_to_visible, mask_rows, queries, scale, cap)
        # Recomputed in the backward pass, or each block of each layer would keep its copy of keys, values and mask.
        outputs.append(checkpoint(attend, query[:, :, queries], key, value, use_reentrant=False))
    return torch.cat(outputs, 2)


def _attend_to_visible(
    mask_rows: MaskRows, queries: slice, scale: float | None, cap: float | None, query: Any, key: Any, value: Any
) -> torch.Tensor:
    """Attends from a block of queries to only those keys that at least one of the queries sees."""
    sees = mask_rows(queries)
    visible = sees.flatten(0, 2).any(0).nonzero()[:, 0]
    key = key.index_select(2, visible)
    value = value.index_select(2, visible)
    sees = sees.index_select(3, visible)
    if cap:
        return capped_attention(query, key, value, torch.where(sees, 0.0, -torch.inf), scale, cap)
    return sdpa(query, key, value, sees, scale=scale, enable_gqa=True)


AttentionInterface.register(BACKEND, _attend)
AttentionMaskInterface.register(BACKEND, AttentionMaskInterface()["sdpa"])
