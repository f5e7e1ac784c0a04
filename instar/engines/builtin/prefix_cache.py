"""Which slot of the key-value cache holds which token: a tree with a node for each distinct prefix."""

import numpy as np


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.root = -1
        self.epoch = 0  # changes whenever a slot that someone remembers may have been given away
        self._now = 0
        self.clear()

    def clear(self) -> None:
        self.epoch += 1
        self.positions = np.zeros(self.capacity, np.int64)
        self._last_used = np.zeros(self.capacity, np.int64)
        self._children: dict[tuple[int, int], int] = {}  # (parent slot, token) to slot
        self._edges: dict[int, tuple[int, int]] = {}  # the reverse
        self._free = list(range(self.capacity - 1, -1, -1))

    def hide(self) -> None:
        """New requests find nothing, while running ones keep the slots that they have."""
        self.root -= 1

    def begin_step(self) -> None:
        self._now += 1

    def pin(self, slots: np.ndarray) -> None:
        """Keeps these slots through this step. They must be a whole path from the root."""
        self._last_used[slots] = self._now

    def room(self) -> int:
        return int(np.count_nonzero(self._last_used != self._now))

    def find(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def add(self, parent: int, token: int, position: int) -> int | None:
        """A pinned slot for a new node, or None if all slots are pinned."""
        if not self._free and not self._evict():
            return None
        slot = self._free.pop()
        self._children[parent, token] = slot
        self._edges[slot] = (parent, token)
        self.positions[slot] = position
        self._last_used[slot] = self._now
        return slot

    def _evict(self) -> bool:
        unused = np.flatnonzero(self._last_used < self._now - 1)
        if not len(unused):  # take from running requests that come later in this step; they will recompute
            unused = np.flatnonzero(self._last_used < self._now)
        # Oldest first and then deepest first, so that no node outlives its parent.
        order = np.lexsort((-self.positions[unused], self._last_used[unused]))
        self._free = unused[order[: self.capacity // 16 + 1]].tolist()
        for slot in self._free:
            del self._children[self._edges.pop(slot)]
        self.epoch += bool(self._free)
        return bool(self._free)
