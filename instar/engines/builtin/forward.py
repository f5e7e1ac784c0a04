"""One forward pass over the open requests, which share their prefixes through the prefix cache."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from instar.engines.builtin.attention import BACKEND, LayerCache, Span, Step, plan_blocks
from instar.engines.builtin.compiled import CompiledDecode
from instar.engines.builtin.prefix_cache import PrefixCache
from instar.engines.builtin.sequence import Sequence
from instar.engines.interface import EngineStats
from instar.models.experts import Routing, compact
from instar.models.image_positions import GRID_MODELS, grid_positions
from instar.models.settings import sees_images
from instar.tokens.images import image_inputs
from instar_protocol.messages import Image

_HEADROOM = 8  # slots left for each running request, so that a new request is not evicted at once


@dataclass
class _Schedule:
    """What goes through the model in one step."""

    row_of_slot: dict[int, int] = field(default_factory=dict)  # in the order of the rows
    tokens: list[int] = field(default_factory=list)  # for each row
    images: list[Image] = field(default_factory=list)  # whose tokens are among the rows
    spans: dict[Sequence, Span] = field(default_factory=dict)  # for each sequence that adds rows
    ready: list[Sequence] = field(default_factory=list)  # whose last token has a row, so that they can sample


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
        """`windows` has each layer's sliding window. A step takes `step_tokens` rows, or more to finish an image."""
        model.set_attn_implementation({"text_config": BACKEND} if sees_images(model.config) else BACKEND)
        self._processor = processor
        self._model = model
        self._windows = windows
        self._step_tokens = step_tokens
        self._stats = stats
        self._cache = PrefixCache(cache_tokens)
        self._storage: dict[int, LayerCache] = {}
        self._routing = routing
        routes_shape = (cache_tokens, *routing.shape) if routing else (0,)
        self._routes = np.zeros(routes_shape, np.uint16)  # [slots, expert layers, top-k]
        self._compiled: CompiledDecode | None = None

    def compile(self) -> None:
        """Compiles the steps that only decode. Call it before the first step, on the thread that runs the steps."""
        self._compiled = CompiledDecode(self._model, self._storage, self._cache.capacity, self._windows)

    def __call__(self, sequences: list[Sequence]) -> tuple[list[Sequence], torch.Tensor]:
        """Runs one step. Returns the sequences that can sample now, and their logits [sequences, vocabulary]."""
        schedule = self._schedule(sequences)
        device = self._model.device
        # Logits are needed only at each ready sequence's last token, and identical sequences share that row.
        last_rows = [schedule.row_of_slot[sequence.slots[sequence.cached - 1]] for sequence in schedule.ready]
        rows = torch.tensor(last_rows, dtype=torch.long, device=device)

        spans = list(schedule.spans.values())
        has_images = any(sequence.request.images for sequence in schedule.spans)
        if self._compiled and not has_images and self._compiled.takes(spans):
            logits = self._compiled(schedule.tokens, spans, self._cache.positions)[rows]
        else:
            distinct_rows, indices = rows.unique(return_inverse=True)
            logits = self._logits(schedule, distinct_rows)[indices]
        self._stats.computed_tokens += len(schedule.tokens)
        return schedule.ready, logits

    def routes(self, sequence: Sequence, start: int) -> np.ndarray:
        """Returns the experts of the cached tokens from `start` on: [tokens, expert layers, top-k].

        They are kept by slot, so they are known also where another request computed the token.
        """
        assert self._routing is not None
        slots = sequence.slots[start : sequence.cached]
        return compact(self._routes[slots], self._routing.experts)

    def forget(self, keep_running: bool) -> None:
        """Drops what the model has computed. With `keep_running`, running requests keep their keys and values."""
        if keep_running:
            self._cache.hide()
        else:
            self._cache.clear()

    def _logits(self, schedule: _Schedule, rows: torch.Tensor) -> torch.Tensor:
        """Runs the model on all of the step's rows, and returns the logits of these: [rows, vocabulary]."""
        device = self._model.device
        row_slots = np.array(list(schedule.row_of_slot))
        step = Step(
            storage=self._storage,
            capacity=self._cache.capacity,
            windows=self._windows,
            row_slots=torch.from_numpy(row_slots).to(device),
            blocks=plan_blocks(list(schedule.spans.values()), self._cache.positions, device),
        )
        input_ids = torch.tensor([schedule.tokens], device=device)  # [1, the step's rows]
        pixels = image_inputs(self._processor, schedule.images, input_ids) if schedule.images else {}
        output = self._model(
            input_ids=input_ids,
            **pixels,
            position_ids=self._position_ids(row_slots, schedule.spans).to(device),
            use_cache=False,
            logits_to_keep=rows,
            cache_step=step,  # Transformers hands it on to the attention backend
        )
        if self._routing and (used := self._routing.used()) is not None:
            self._routes[row_slots] = used.cpu().numpy()
        return output.logits[0]

    def _schedule(self, sequences: list[Sequence]) -> _Schedule:
        """Gives the sequences rows in their order, and stops at the first that does not get all the rows it needs."""
        self._cache.begin_step()
        schedule = _Schedule()
        for sequence in sequences:
            self._reuse(sequence, schedule.row_of_slot)
            start = sequence.cached
            missing = len(sequence.tokens) - start
            needs_prefill = missing > 1
            if schedule.ready and needs_prefill and missing + _HEADROOM * len(schedule.ready) > self._cache.room():
                break

            rows_left = max(0, self._step_tokens - len(schedule.tokens))
            wanted = min(missing, rows_left)
            if image := sequence.image_around(start + wanted):  # the model takes an image whole or not at all
                wanted = image.end - start
            if sequence.request.images and wanted > self._cache.room():
                break

            added = self._extend(sequence, schedule.row_of_slot, wanted)
            if added:
                end = sequence.cached
                schedule.tokens += sequence.tokens[start:end]
                schedule.images += [image for image in sequence.request.images if start <= image.start < end]
                schedule.spans[sequence] = Span(path=sequence.slots[:end], rows=added)
            if added < missing:
                break
            schedule.ready.append(sequence)
        return schedule

    def _reuse(self, sequence: Sequence, row_of_slot: dict[int, int]) -> None:
        """Follows the sequence down the tree for as far as its nodes exist, and pins that path."""
        cache = self._cache
        length = len(sequence.tokens)
        if sequence.epoch != cache.epoch:  # some of its slots may be gone, so start again from the root
            sequence.epoch = cache.epoch
            sequence.cached = 0
        if len(sequence.slots) < length:
            sequence.slots = np.resize(sequence.slots, 2 * length)

        while sequence.cached < length:
            slot = cache.find(self._parent(sequence), sequence.key(sequence.cached))
            if slot is None:
                break
            # The cache holds no logits, so the last token needs a row in this very step.
            if sequence.cached == length - 1 and slot not in row_of_slot:
                break
            sequence.slots[sequence.cached] = slot
            sequence.cached += 1
            self._stats.reused_tokens += 1
        cache.pin(sequence.slots[: sequence.cached])
        if image := sequence.image_around(sequence.cached):
            sequence.cached = image.start

    def _extend(self, sequence: Sequence, row_of_slot: dict[int, int], count: int) -> int:
        """Gives up to `count` more of the sequence's tokens a slot and a row. Returns how many got them."""
        for added in range(count):
            parent = self._parent(sequence)
            key = sequence.key(sequence.cached)
            slot = self._cache.find(parent, key)
            if slot is None:
                slot = self._cache.add(parent, key, position=sequence.cached)
                if slot is None:  # the cache is full
                    return added
            row_of_slot[slot] = len(row_of_slot)
            sequence.slots[sequence.cached] = slot
            sequence.cached += 1
        self._cache.pin(sequence.slots[: sequence.cached])
        return count

    def _parent(self, sequence: Sequence) -> int:
        """Returns the slot under which the sequence's next node hangs."""
        return int(sequence.slots[sequence.cached - 1]) if sequence.cached else self._cache.root

    def _position_ids(self, row_slots: np.ndarray, spans: dict[Sequence, Span]) -> torch.Tensor:
        """Returns the rows' positions: [1, rows], or [3, 1, rows] if there are images that lie on a grid."""
        has_images = any(sequence.request.images for sequence in spans)
        if not (has_images and self._model.config.model_type in GRID_MODELS):
            return torch.from_numpy(self._cache.positions[row_slots])[None]
        positions = []
        for sequence, span in spans.items():
            if sequence.request.images and sequence.grid is None:
                context = torch.tensor(sequence.request.token_ids, dtype=torch.long)[None]  # [1, context]
                pixels = image_inputs(self._processor, sequence.request.images, context)
                sequence.grid = grid_positions(self._model, context, pixels, torch.arange(context.shape[1]))
            positions.append(sequence.rotary_positions(sequence.cached - span.rows, sequence.cached))
        return torch.cat(positions, 1)[:, None]
