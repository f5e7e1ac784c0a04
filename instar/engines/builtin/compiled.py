"""Decode steps in a few fixed shapes, through `torch.compile`. On a GPU, each shape is replayed as a CUDA graph."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from instar.engines.builtin.attention import Block, LayerCache, Span, Step, join_spans, make_block

_FEWEST_ROWS = 8
_FEWEST_SLOTS = 512
# All rows attend in one call. If it masks out more query-key pairs than this, launching kernels is the lesser cost.
_MOST_WASTED_PAIRS = 2**24


class CompiledDecode:
    """Pads a step's rows and its slots to powers of two. One compiled program serves all of those shapes."""

    @torch.inference_mode()
    def __init__(self, model: Any, storage: dict[int, LayerCache], capacity: int, windows: list[int | None]) -> None:
        """Compiles now, so that no request or push waits for that. No slot of the cache may be in use yet."""
        self._model = model
        self._storage = storage
        self._capacity = capacity
        self._windows = windows
        trial = ([0], [Span(path=np.zeros(1, np.int64), rows=1)], np.zeros(capacity, np.int64))
        self._run = self._logits
        self(*trial)  # allocates the storage
        for layer in storage.values():
            for tensor in layer:  # a CUDA graph may write only to inputs that never move
                torch._dynamo.mark_static_address(tensor)
        self._run = torch.compile(self._logits, mode="reduce-overhead" if model.device.type == "cuda" else None)
        self(*trial)

    @staticmethod
    def takes(spans: list[Span]) -> bool:
        """Returns whether a step only decodes, and is small enough to attend in one call."""
        return all(span.rows == 1 for span in spans) and len(join_spans(spans, _MOST_WASTED_PAIRS)) == 1

    def __call__(self, tokens: list[int], spans: list[Span], positions: np.ndarray) -> torch.Tensor:
        """Returns logits [padded rows, vocabulary], which the next call may overwrite.

        Each span has one of the `tokens`. `positions` [capacity] has each slot's position in its sequence.
        """
        device = self._model.device
        # Spare rows repeat the last one, so they write the same keys and values to the same slot.
        spare_rows = _padding(len(spans), _FEWEST_ROWS)
        tokens = tokens + tokens[-1:] * spare_rows
        spans = spans + spans[-1:] * spare_rows
        row_slots = np.array([span.path[-1] for span in spans])
        block = make_block(spans, 0, positions, device)

        # Spare columns are masked. They repeat a slot that is in use, as one that was never written could hold a NaN.
        spare_slots = _padding(len(block.slots), _FEWEST_SLOTS)
        inputs = (
            torch.tensor(tokens, device=device),
            torch.from_numpy(positions[row_slots]).to(device),
            torch.from_numpy(row_slots).to(device),
            torch.cat([block.slots, block.slots[:1].expand(spare_slots)]),
            pad(block.on_path, (0, spare_slots), value=False),
            pad(block.distance, (0, spare_slots)),
        )
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)))
        torch.compiler.cudagraph_mark_step_begin()
        return self._run(*inputs)

    def _logits(
        self,
        tokens: torch.Tensor,  # [rows], like the next two
        positions: torch.Tensor,
        row_slots: torch.Tensor,
        slots: torch.Tensor,  # this and the rest as in `Block`
        on_path: torch.Tensor,
        distance: torch.Tensor,
    ) -> torch.Tensor:
        block = Block(slice(None), slots, on_path, distance)
        step = Step(self._storage, self._capacity, self._windows, row_slots, [block])
        output = self._model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, cache_step=step)
        return output.logits[0]


def _padding(count: int, fewest: int) -> int:
    """Returns what is missing up to a power of two that is at least `fewest`."""
    return max(fewest, 1 << (count - 1).bit_length()) - count
