"""A step for models with recurrent state or special attention, which cannot use the prefix cache.

Each distinct context is read alone, into the model's own cache. Its requests then decode with others, in padded rows.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from instar.engines.builtin.padded_caches import can_pad, join_caches, keep_rows
from instar.engines.builtin.sequence import Sequence
from instar.engines.interface import EngineStats
from instar.models.experts import Routing, compact

_CACHE_ARGUMENTS = ("past_key_values", "cache_params")  # under which Transformers' models return and take a cache
_FREE_PADDING = 256  # tokens in each row. Beyond that, padding may at most double a batch.


@dataclass
class _Batch:
    """Sequences that decode in one forward pass."""

    sequences: list[Sequence]  # one for each row of the cache
    cache: dict[str, Any]  # as arguments for the model


class PaddedForward:
    """Has the same methods as `SharedForward`.

    Attributes:
        batches_requests: Whether the model's cache can have several rows. If not, each request runs alone.
    """

    def __init__(self, model: Any, routing: Routing | None, stats: EngineStats) -> None:
        self._model = model
        self._routing = routing
        self._stats = stats
        self._batches: list[_Batch] = []
        self._routes: dict[Sequence, np.ndarray] = {}  # of the last step's inputs: [tokens, expert layers, top-k]
        with torch.inference_mode():
            trial = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=True)
        self.batches_requests = can_pad(model, trial.get("past_key_values"))

    def __call__(self, sequences: list[Sequence]) -> tuple[list[Sequence], torch.Tensor]:
        """Runs one step. Returns the sequences, which can all sample now, and their logits [sequences, vocabulary]."""
        self._routes = {}
        self._drop_all_but(set(sequences))
        logits: dict[Sequence, torch.Tensor] = {}
        for batch in self._batches:
            logits.update(zip(batch.sequences, self._decode(batch), strict=True))

        by_context = defaultdict(list)
        for sequence in sequences:
            if sequence not in logits:
                by_context[tuple(sequence.tokens) if self.batches_requests else sequence].append(sequence)
        for equal in by_context.values():
            logits |= dict.fromkeys(equal, self._prefill(equal))
        if by_context and self.batches_requests:
            self._join_batches()
        return sequences, torch.stack([logits[sequence] for sequence in sequences])

    def routes(self, sequence: Sequence, start: int) -> np.ndarray:
        """Returns the experts of the cached tokens from `start` on, which must have been inputs of the last step."""
        count = sequence.cached - start
        return self._routes[sequence][-count:]

    def forget(self, keep_running: bool) -> None:
        """Drops what the model has computed. With `keep_running`, running requests keep their caches."""
        if not keep_running:
            self._batches = []

    def _drop_all_but(self, running: set[Sequence]) -> None:
        """A sequence that has given way to an urgent one loses its row too, and is read anew."""
        # Some models return no cache, and read each sequence anew at each step.
        self._batches = [batch for batch in self._batches if batch.cache and not running.isdisjoint(batch.sequences)]
        for batch in self._batches:
            rows = [row for row, sequence in enumerate(batch.sequences) if sequence in running]
            if len(rows) < len(batch.sequences):
                batch.sequences = [batch.sequences[row] for row in rows]
                self._keep_rows(batch, rows)

    def _keep_rows(self, batch: _Batch, rows: list[int]) -> None:
        longest = max(sequence.cached for sequence in batch.sequences)
        keep_rows(batch.cache["past_key_values"], torch.tensor(rows, device=self._model.device), longest)

    def _prefill(self, equal: list[Sequence]) -> torch.Tensor:
        """Starts a batch of sequences that have the same tokens, and returns their logits [vocabulary]."""
        batch = _Batch(equal, cache={})
        (logits,) = self._forward(batch, [equal[0].tokens])
        if len(equal) > 1:
            self._keep_rows(batch, [0] * len(equal))
            self._stats.reused_tokens += (len(equal) - 1) * len(equal[0].tokens)
        self._batches.append(batch)
        return logits

    def _decode(self, batch: _Batch) -> torch.Tensor:
        """Computes each sequence's newest token, and returns the logits [sequences, vocabulary]."""
        padding = {}
        if self.batches_requests:
            positions = torch.tensor([[sequence.cached] for sequence in batch.sequences], device=self._model.device)
            longest = max(sequence.cached for sequence in batch.sequences)
            columns = torch.arange(longest + 1, device=positions.device)
            padding = {"position_ids": positions, "attention_mask": (columns >= longest - positions).long()}
        return self._forward(batch, [sequence.tokens[-1:] for sequence in batch.sequences], **padding)

    def _forward(self, batch: _Batch, rows: list[list[int]], **padding: torch.Tensor) -> torch.Tensor:
        """`rows` has the inputs of each sequence, or once those of all. Returns the last logits [rows, vocabulary]."""
        input_ids = torch.tensor(rows, device=self._model.device)
        output = self._model(input_ids=input_ids, use_cache=True, logits_to_keep=1, **batch.cache, **padding)
        batch.cache = {name: output[name] for name in _CACHE_ARGUMENTS if name in output}
        for sequence in batch.sequences:
            sequence.cached = len(sequence.tokens)

        if self._routing and (used := self._routing.used()) is not None:
            routes = compact(used.cpu().numpy(), self._routing.experts).reshape(*input_ids.shape, *used.shape[1:])
            by_sequence = np.broadcast_to(routes, (len(batch.sequences), *routes.shape[1:]))
            self._routes.update(zip(batch.sequences, by_sequence, strict=True))
        self._stats.computed_tokens += input_ids.numel()
        return output.logits[:, -1]

    def _join_batches(self) -> None:
        """Joins batches of like length, so that one long request does not pad all the others."""
        joined: list[list[_Batch]] = []
        lengths: list[int] = []  # of the sequences in the last list of `joined`
        for batch in sorted(self._batches, key=lambda batch: max(sequence.cached for sequence in batch.sequences)):
            own_lengths = [sequence.cached for sequence in batch.sequences]
            lengths += own_lengths
            if not joined or len(lengths) * (max(lengths) - _FREE_PADDING) > 2 * sum(lengths):
                joined.append([])
                lengths = own_lengths
            joined[-1].append(batch)

        self._batches = [batches[0] for batches in joined]
        for batches in joined:
            if len(batches) > 1:
                join_caches([batch.cache["past_key_values"] for batch in batches])
                batches[0].sequences = [sequence for batch in batches for sequence in batch.sequences]
