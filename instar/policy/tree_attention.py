"""Attention over a large prefix tree on a CPU, with no mask of nodes² entries and no copies of ancestors' keys.

In depth-first order, a node is seen by the nodes that follow it, up to its subtree's end. So a block of keys meets one
slice of the queries, in one call of torch's flash kernel. The calls' results are joined by their log-sum-exps.
"""

from dataclasses import dataclass
from typing import Any

import torch

_MIN_BLOCK = 64  # keys. Shorter chains share a call, under a mask.
_HIDDEN = -1e30  # not -inf, since a query may see none of a block's keys

# Unlike `scaled_dot_product_attention`, these give and take each query's log-sum-exp.
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class _Block:
    """The nodes of one call. Both slices start at the same node."""

    keys: slice
    queries: slice
    is_chain: bool  # whether each key is the child of the one before, so that a causal mask is right

    def settings(self, subtree_ends: torch.Tensor, dtype: torch.dtype) -> dict[str, Any]:
        """Returns the kernel's arguments that say which query sees which key."""
        if self.is_chain:
            return {"dropout_p": 0.0, "is_causal": True}
        keys = torch.arange(self.keys.start, self.keys.stop)
        queries = torch.arange(self.queries.start, self.queries.stop)[:, None]
        sees = (keys <= queries) & (queries < subtree_ends[self.keys])
        return {"dropout_p": 0.0, "is_causal": False, "attn_mask": torch.where(sees, 0.0, _HIDDEN).to(dtype)}


def attend_to_ancestors(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, subtree_ends: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Lets each node attend to itself and its ancestors, and returns [1, heads, nodes, head size].

    `query` has that shape too. `key` and `value` have it with fewer heads, or as many.
    """
    return _TreeAttention.apply(query, key, value, subtree_ends, scale)


def _blocks(subtree_ends: torch.Tensor) -> list[_Block]:
    """Cuts the nodes into chains, which have no branch, and joins neighbouring short ones."""
    reaches, lengths = subtree_ends.unique_consecutive(return_counts=True)
    blocks: list[_Block] = []
    start = 0
    for reach, length in zip(reaches.tolist(), lengths.tolist(), strict=True):
        end = start + length
        if blocks and length < _MIN_BLOCK and start - blocks[-1].keys.start < _MIN_BLOCK:
            last = blocks.pop()
            first = last.keys.start
            blocks.append(_Block(slice(first, end), slice(first, max(reach, last.queries.stop)), is_chain=False))
        else:
            blocks.append(_Block(slice(start, end), slice(start, reach), is_chain=True))
        start = end
    return blocks


def _operands(block: _Block, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    """Gives each query head keys of its own, since the backward kernel divides its threads by key heads."""
    repeats = query.shape[1] // key.shape[1]
    repeated = [each[:, :, block.keys].repeat_interleave(repeats, 1) for each in (key, value)]
    return [query[:, :, block.queries], *repeated]


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        subtree_ends: torch.Tensor,
        scale: float | None,
    ) -> torch.Tensor:
        _, heads, nodes, head_size = query.shape
        output = torch.zeros(1, nodes, heads, head_size).transpose(1, 2)  # in memory as the kernel has it
        log_sums = torch.full((1, nodes, heads), -torch.inf).transpose(1, 2)
        for block in _blocks(subtree_ends):
            settings = block.settings(subtree_ends, query.dtype)
            block_output, block_log_sums = _flash(*_operands(block, query, key, value), **settings, scale=scale)
            log_sums_so_far = log_sums[:, :, block.queries]
            share = torch.sigmoid(block_log_sums - log_sums_so_far)  # of each query's attention so far
            output[:, :, block.queries].lerp_(block_output.float(), share[..., None])
            log_sums_so_far.copy_(torch.logaddexp(log_sums_so_far, block_log_sums))
        output = output.to(query.dtype)
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, subtree_ends, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        query, key, value, subtree_ends, output, log_sums = ctx.saved_tensors
        key_heads = key.shape[1]
        query_gradient = torch.zeros_like(query, dtype=torch.float32)
        key_gradient = torch.empty_like(key)
        value_gradient = torch.empty_like(value)
        for block in _blocks(subtree_ends):
            # Given the whole output and log-sum-exps, the kernel returns this block's term of each gradient.
            of_queries, of_keys, of_values = _flash_backward(
                gradient[:, :, block.queries],
                *_operands(block, query, key, value),
                output[:, :, block.queries],
                log_sums[:, :, block.queries],
                **block.settings(subtree_ends, query.dtype),
                scale=ctx.scale,
            )
            query_gradient[:, :, block.queries] += of_queries
            key_gradient[:, :, block.keys] = of_keys.unflatten(1, (key_heads, -1)).sum(2)
            value_gradient[:, :, block.keys] = of_values.unflatten(1, (key_heads, -1)).sum(2)
        return query_gradient.to(query.dtype), key_gradient, value_gradient, None, None
