"""One step of the model over the open requests, oldest first."""

from typing import Any

import numpy as np
import torch

from instar.engines.builtin.attention import BACKEND, Span, Step, plan_blocks
from instar.engines.builtin.prefix_cache import PrefixCache
from instar.engines.builtin.sequence import Sequence
from instar.engines.interface import EngineStats
from instar.models.experts import Routing, compact
from instar.models.image_positions import GRID_MODELS, grid_positions
from instar.models.loading import sees_images
from instar.tokens.images import image_inputs
from instar_protocol.messages import Image

_HEADROOM = 8  # slots left for each running request, so that a new one is not evicted at once


class SharedForward:
    """Prefills and decodes in one pass, with one row for each distinct prefix.

    Samples of a group therefore share their prompt, and also their reply for as long as it is the same.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        windows: list[int | None],
        cache_tokens: int,
        step_tokens: int,
        routing: Routing | None,
        stats: EngineStats,
    ) -> None:
        model.set_attn_implementation({"text_config": BACKEND} if sees_images(model.config) else BACKEND)
        self._processor = processor
        self._model = model
        self._windows = windows
        self._step_tokens = step_tokens
        self._stats = stats
        self._cache = PrefixCache(cache_tokens)
        self._storage: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._routing = routing
        self._routes = np.zeros((cache_tokens, *routing.shape) if routing else 0, np.uint16)  # by slot

    def routes(self, sequence: Sequence, start: int) -> np.ndarray:
        """The experts behind the cached inputs from `start` on, also where another request computed them."""
        assert self._routing is not None
        return compact(self._routes[sequence.slots[start : sequence.cached]], self._routing.experts)

    def forget(self, keep_running: bool) -> None:
        if keep_running:
            self._cache.hide()
        else:
            self._cache.clear()

    def __call__(self, sequences: list[Sequence]) -> tuple[list[Sequence], torch.Tensor]:
        """Returns the sequences that can sample now, and their logits."""
        self._cache.begin_step()
        rows: dict[int, int] = {}  # slot to row
        tokens: list[int] = []
        spans: list[Span] = []
        ready: list[Sequence] = []
        images: list[Image] = []
        extended: list[tuple[Sequence, int]] = []  # each with the place of its first new token
        for sequence in sequences:
            self._reuse(sequence, rows)
            missing = len(sequence.tokens) - sequence.cached
            if ready and missing > 1 and missing + _HEADROOM * len(ready) > self._cache.room():
                break
            start, wanted = sequence.cached, max(0, min(missing, self._step_tokens - len(tokens)))
            if image := sequence.image_around(start + wanted):  # the model takes an image whole or not at all
                wanted = image.end - start
            if sequence.request.images and wanted > self._cache.room():
                break
            if count := self._extend(sequence, rows, wanted):
                tokens += sequence.tokens[start : sequence.cached]
                images += [image for image in sequence.request.images if start <= image.start < sequence.cached]
                spans.append(Span(sequence.slots[: sequence.cached], count))
                extended.append((sequence, start))
            if count < missing:
                break
            ready.append(sequence)

        device = self._model.device
        row_slots = np.array(list(rows))
        last_rows = torch.tensor([rows[s.slots[s.cached - 1]] for s in ready], dtype=torch.long, device=device)
        distinct, inverse = last_rows.unique(return_inverse=True)
        blocks = plan_blocks(spans, self._cache.positions, device)
        step = Step(self._storage, self._cache.capacity, self._windows, torch.from_numpy(row_slots).to(device), blocks)
        input_ids = torch.tensor([tokens], device=device)
        logits = self._model(
            input_ids=input_ids,
            **(image_inputs(self._processor, images, input_ids) if images else {}),
            position_ids=self._position_ids(row_slots, extended).to(device),
            use_cache=False,
            logits_to_keep=distinct,
            cache_step=step,
        ).logits
        if self._routing and (used := self._routing.used()) is not None:
            self._routes[row_slots] = used.cpu().numpy()
        self._stats.computed_tokens += len(tokens)
        return ready, logits[0, inverse]

    def _position_ids(self, row_slots: np.ndarray, extended: list[tuple[Sequence, int]]) -> torch.Tensor:
        has_images = any(sequence.request.images for sequence, _ in extended)
        if not (has_images and self._model.config.model_type in GRID_MODELS):
            return torch.from_numpy(self._cache.positions[row_slots])[None]
        for sequence, _ in extended:
            if sequence.request.images and sequence.grid is None:
                context = torch.tensor(sequence.request.token_ids, dtype=torch.long)[None]
                inputs = image_inputs(self._processor, sequence.request.images, context)
                sequence.grid = grid_positions(self._model, context, inputs, torch.arange(context.shape[1]))
        return torch.cat([sequence.rotary_positions(start, sequence.cached) for sequence, start in extended], 1)[
            :, None
        ]

    def _reuse(self, sequence: Sequence, rows: dict[int, int]) -> None:
        """Follows the sequence down the tree for as far as its nodes exist."""
        cache, total = self._cache, len(sequence.tokens)
        if sequence.cache != cache.epoch:
            sequence.cache, sequence.cached = cache.epoch, 0
        if len(sequence.slots) < total:
            sequence.slots = np.resize(sequence.slots, 2 * total)
        while sequence.cached < total:
            slot = cache.find(self._parent(sequence), sequence.key(sequence.cached))
            # The cache holds no logits, so the last token needs a row in this very step.
            if slot is None or (sequence.cached == total - 1 and slot not in rows):
                break
            sequence.slots[sequence.cached] = slot
            sequence.cached += 1
            self._stats.reused_tokens += 1
        cache.pin(sequence.slots[: sequence.cached])
        if image := sequence.image_around(sequence.cached):
            sequence.cached = image.start

    def _extend(self, sequence: Sequence, rows: dict[int, int], count: int) -> int:
        """Gives up to `count` more of the sequence's tokens a row, and returns how many."""
        for done in range(count):
            parent, token = self._parent(sequence), sequence.key(sequence.cached)
            slot = self._cache.find(parent, token)
            if slot is None and (slot := self._cache.add(parent, token, sequence.cached)) is None:
                return done
            rows[slot] = len(rows)
            sequence.slots[sequence.cached] = slot
            sequence.cached += 1
        self._cache.pin(sequence.slots[: sequence.cached])
        return count

    def _parent(self, sequence: Sequence) -> int:
        return int(sequence.slots[sequence.cached - 1]) if sequence.cached else self._cache.root


class SeparateForward:
    """For recurrent state or special attention: each request runs alone, on the model's own cache."""

    def __init__(self, model: Any, routing: Routing | None, stats: EngineStats) -> None:
        self._model = model
        self._routing = routing
        self._routes: dict[Sequence, np.ndarray] = {}  # of the inputs of the last step
        self._stats = stats
        self._epoch = 0

    def forget(self, keep_running: bool) -> None:
        self._epoch += not keep_running

    def routes(self, sequence: Sequence, start: int) -> np.ndarray:
        return self._routes[sequence][start - sequence.cached :]

    def __call__(self, sequences: list[Sequence]) -> tuple[list[Sequence], torch.Tensor]:
        logits, self._routes = [], {}
        for sequence in sequences:
            epoch, state = sequence.cache or (None, {})
            if epoch != self._epoch or not state:
                sequence.cached, state = 0, {}
            new = torch.tensor([sequence.tokens[sequence.cached :]], device=self._model.device)
            output = self._model(input_ids=new, use_cache=True, logits_to_keep=1, **state)
            state = {name: output[name] for name in ("past_key_values", "cache_params") if name in output}
            sequence.cache, sequence.cached = (self._epoch, state), len(sequence.tokens)
            if self._routing and (used := self._routing.used()) is not None:
                self._routes[sequence] = compact(used.cpu().numpy(), self._routing.experts)
            self._stats.computed_tokens += new.numel()
            logits.append(output.logits[0, -1])
        return sequences, torch.stack(logits)
