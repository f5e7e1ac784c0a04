"""Attention over the slots of the prefix cache, registered with Transformers as an attention backend."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from instar.models.attention import capped_attention

BACKEND = "instar_prefix_cache"

# One more attention call costs about as much as this many query-key pairs.
_CALL_COST = {"cpu": 4_000, "cuda": 4_000_000}


class LayerCache(NamedTuple):
    """One attention call's part of the key-value cache. Most models make one call in each layer."""

    keys: torch.Tensor  # [capacity, kv_heads, head_size]
    values: torch.Tensor  # [capacity, kv_heads, value_size]


@dataclass
class Span:
    """The rows that one sequence adds to a step: the last `rows` nodes of its path."""

    path: np.ndarray  # [tokens]: the slot of each of the sequence's tokens, up to the last new one
    rows: int


@dataclass
class Block:
    """Neighbouring spans that attend in one call, so that the slots which they share are read once."""

    rows: slice  # of the step's rows
    slots: torch.Tensor  # [slots]: every slot on the spans' paths, once
    on_path: torch.Tensor  # [rows, slots]: whether the slot is on the path of the row's sequence
    distance: torch.Tensor  # [rows, slots]: the row's position minus the slot's
    _masks: dict[tuple[int | None, int], torch.Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, repeats: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns the additive causal mask, [repeats * rows, slots]. Layers with the same window share it."""
        if (window, repeats) not in self._masks:
            visible = self.on_path & (self.distance >= 0)
            if window is not None:
                visible &= self.distance < window
            additive = torch.where(visible, 0.0, -torch.inf).to(dtype)
            self._masks[window, repeats] = additive.repeat(repeats, 1)
        return self._masks[window, repeats]


@dataclass
class Step:
    """What the attention layers need in one forward pass."""

    storage: dict[int, LayerCache]  # by call; each call allocates its entry in the first pass
    capacity: int  # of the cache, in slots
    windows: list[int | None]  # by layer: how many positions a token sees, or None for all
    row_slots: torch.Tensor  # [rows]: where each row's key and value go
    blocks: list[Block]  # together they cover the rows, in order
    calls: int = 0  # of the attention function, so far


def plan_blocks(spans: list[Span], positions: np.ndarray, device: torch.device) -> list[Block]:
    """Divides a step's spans into attention calls. `positions` [capacity] has each slot's position in its sequence."""
    blocks = []
    first_row = 0
    for neighbours in join_spans(spans, _CALL_COST.get(device.type, 0)):
        block = make_block(neighbours, first_row, positions, device)
        blocks.append(block)
        first_row = block.rows.stop
    return blocks


def join_spans(spans: list[Span], call_cost: int) -> list[list[Span]]:
    """Joins neighbours for as long as the query-key pairs that get masked out cost less than another call."""
    joined: list[list[Span]] = []
    rows = slots = wasted_pairs = 0  # of the last list in `joined`
    for span in spans:
        if joined:
            previous_path = joined[-1][-1].path[: len(span.path)]
            shared_slots = int(np.count_nonzero(previous_path == span.path[: len(previous_path)]))
            new_slots = len(span.path) - shared_slots
            # The earlier rows would meet this span's new slots, and this span's rows the slots off its path.
            wasted_pairs += rows * new_slots + span.rows * (slots - shared_slots)
            if wasted_pairs <= call_cost:
                joined[-1].append(span)
                rows += span.rows
                slots += new_slots
                continue
        joined.append([span])
        rows = span.rows
        slots = len(span.path)
        wasted_pairs = 0
    return joined


def make_block(spans: list[Span], first_row: int, positions: np.ndarray, device: torch.device) -> Block:
    """Returns the attention call for these spans, whose rows start at `first_row` of the step."""

    def on_device(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(device)

    span_indices = np.arange(len(spans))
    nodes = np.concatenate([span.path for span in spans])  # [nodes]: all paths, end to end
    node_spans = np.repeat(span_indices, [len(span.path) for span in spans])  # [nodes]
    slots, node_columns = np.unique(nodes, return_inverse=True)  # [slots], and each node's index in it
    span_has_slot = np.zeros((len(spans), len(slots)), bool)
    span_has_slot[node_spans, node_columns] = True

    row_spans = np.repeat(span_indices, [span.rows for span in spans])  # [rows]
    row_slots = np.concatenate([span.path[-span.rows :] for span in spans])  # [rows]
    row_positions = on_device(positions[row_slots]).int()
    slot_positions = on_device(positions[slots]).int()
    return Block(
        rows=slice(first_row, first_row + len(row_slots)),
        slots=on_device(slots),
        on_path=on_device(span_has_slot)[on_device(row_spans)],
        distance=row_positions[:, None] - slot_positions,
    )


def _attend(
    module: Any,
    query: torch.Tensor,  # [1, heads, rows, head_size]
    key: torch.Tensor,  # [1, kv_heads, rows, head_size]
    value: torch.Tensor,  # [1, kv_heads, rows, value_size]
    attention_mask: None,
    *,
    cache_step: Step,
    scaling: float | None = None,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[torch.Tensor, None]:
    """Stores the rows' keys and values in the cache, and lets each row attend to its path.

    Returns the output, [1, rows, heads, value_size], and None where Transformers expects attention weights.
    """
    call = cache_step.calls  # not the layer's index: a layer may attend twice, or run several times
    cache_step.calls += 1
    _, heads, _, head_size = query.shape
    _, kv_heads, _, value_size = value.shape
    if call not in cache_step.storage:
        cache_step.storage[call] = LayerCache(
            keys=key.new_empty(cache_step.capacity, kv_heads, head_size),
            values=value.new_empty(cache_step.capacity, kv_heads, value_size),
        )
    cache = cache_step.storage[call]
    cache.keys.index_copy_(0, cache_step.row_slots, key[0].transpose(0, 1))
    cache.values.index_copy_(0, cache_step.row_slots, value[0].transpose(0, 1))

    # Query heads that share a key head become more rows of that head, so that no key is copied for each.
    repeats = heads // kv_heads
    outputs = []
    for block in cache_step.blocks:
        inputs = (
            query[:, :, block.rows].reshape(1, kv_heads, -1, head_size),  # [1, kv_heads, repeats * rows, head_size]
            cache.keys.index_select(0, block.slots).transpose(0, 1)[None],  # [1, kv_heads, slots, head_size]
            cache.values.index_select(0, block.slots).transpose(0, 1)[None],  # [1, kv_heads, slots, value_size]
            block.mask(cache_step.windows[module.layer_idx], repeats, query.dtype),
        )
        if softcap:
            output = capped_attention(*inputs, scaling, softcap)
        else:
            output = scaled_dot_product_attention(*inputs, scale=scaling)
        outputs.append(output.reshape(1, heads, -1, value_size).transpose(1, 2))  # [1, rows, heads, value_size]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(BACKEND, _attend)
