"""Attention over the slots of the prefix cache, registered with Transformers as an attention backend."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

BACKEND = "instar_prefix_cache"

# One more attention call costs about as much as this many query-key pairs.
_CALL_COST = {"cpu": 4_000, "cuda": 4_000_000}


@dataclass
class Span:
    """The rows that one sequence adds to a step: the last `rows` nodes of its path."""

    path: np.ndarray
    rows: int


@dataclass
class Block:
    """Neighbouring spans that attend in one call, so that the slots which they share are read once."""

    rows: slice
    slots: torch.Tensor
    on_path: torch.Tensor  # [rows, slots]
    distance: torch.Tensor  # [rows, slots]: the row's position minus the slot's
    _masks: dict[tuple[int | None, int], torch.Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> torch.Tensor:
        if (window, repeats) not in self._masks:
            seen = self.on_path & (self.distance >= 0)
            if window is not None:
                seen &= self.distance < window
            self._masks[window, repeats] = torch.where(seen, 0.0, -torch.inf).to(dtype).repeat(repeats, 1)
        return self._masks[window, repeats]


@dataclass
class Step:
    """What the attention layers need in one forward pass."""

    storage: dict[int, tuple[torch.Tensor, torch.Tensor]]  # by layer: keys and values, [slots, heads, size]
    capacity: int
    windows: list[int | None]  # by layer
    row_slots: torch.Tensor
    blocks: list[Block]


def plan_blocks(spans: list[Span], positions: np.ndarray, device: torch.device) -> list[Block]:
    """Joins spans for as long as the pairs that are computed in vain cost less than another call."""
    runs: list[list[Span]] = []
    rows = slots = wasted = 0
    for span in spans:
        shared = 0
        if runs:
            previous = runs[-1][-1].path[: len(span.path)]
            shared = int(np.count_nonzero(previous == span.path[: len(previous)]))
        new_slots = len(span.path) - shared
        wasted += rows * new_slots + span.rows * (slots - shared)
        if runs and wasted <= _CALL_COST.get(device.type, 0):
            runs[-1].append(span)
            rows, slots = rows + span.rows, slots + new_slots
        else:
            runs.append([span])
            rows, slots, wasted = span.rows, len(span.path), 0

    blocks: list[Block] = []
    for run in runs:
        blocks.append(_block(run, blocks[-1].rows.stop if blocks else 0, positions, device))
    return blocks


def _block(spans: list[Span], first_row: int, positions: np.ndarray, device: torch.device) -> Block:
    slots, columns = np.unique(np.concatenate([span.path for span in spans]), return_inverse=True)
    on_path = np.zeros((len(spans), len(slots)), bool)
    on_path[np.repeat(np.arange(len(spans)), [len(span.path) for span in spans]), columns] = True
    row_spans = np.repeat(np.arange(len(spans)), [span.rows for span in spans])
    row_slots = np.concatenate([span.path[-span.rows :] for span in spans])

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device)

    distance = tensor(positions[row_slots]).int()[:, None] - tensor(positions[slots]).int()
    rows = slice(first_row, first_row + len(row_slots))
    return Block(rows, tensor(slots), tensor(on_path)[tensor(row_spans)], distance)


def _attend(
    module: Any,
    query: torch.Tensor,  # [1, heads, rows, size], like key and value
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    cache_step: Step,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    step, layer = cache_step, module.layer_idx
    heads, kv_heads = query.shape[1], key.shape[1]
    if layer not in step.storage:
        step.storage[layer] = (
            key.new_empty(step.capacity, kv_heads, key.shape[-1]),
            value.new_empty(step.capacity, kv_heads, value.shape[-1]),
        )
    keys, values = step.storage[layer]
    keys.index_copy_(0, step.row_slots, key[0].transpose(0, 1))
    values.index_copy_(0, step.row_slots, value[0].transpose(0, 1))

    outputs = []
    for block in step.blocks:
        # Query heads that share a key head become more rows of it, so that no key is copied for each.
        output = scaled_dot_product_attention(
            query[:, :, block.rows].reshape(1, kv_heads, -1, query.shape[-1]),
            keys.index_select(0, block.slots).transpose(0, 1)[None],
            values.index_select(0, block.slots).transpose(0, 1)[None],
            block.mask(step.windows[layer], heads // kv_heads, query.dtype),
            scale=scaling,
        )
        outputs.append(output.reshape(1, heads, -1, value.shape[-1]).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(BACKEND, _attend)
