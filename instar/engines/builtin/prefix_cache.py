"""Which slot of the key-value cache holds which token: a tree with a node for each distinct prefix."""

import numpy as np

_EVICTION_DIVISOR = 16  # an eviction sorts the slots, so it frees up to a sixteenth of them at once


class PrefixCache:
    """Hands out slots, and evicts the least recently used. The keys and values themselves are stored elsewhere.

    A node is known by its parent's slot and its token. A slot is pinned if the current step has used it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in slots
        self.root = -1  # the parent of a sequence's first token; negative, so that it is no slot
        self.epoch = 0  # changes whenever a slot that a sequence remembers may have been given away
        self._step = 0
        self.clear()

    def clear(self) -> None:
        """Frees every slot."""
        self.epoch += 1
        self.positions = np.zeros(self.capacity, np.int64)  # [slots]: each token's position in its sequence
        self._last_used = np.zeros(self.capacity, np.int64)  # [slots]: the step that last pinned it
        self._children: dict[tuple[int, int], int] = {}  # (parent slot, token) to slot
        self._edges: dict[int, tuple[int, int]] = {}  # the reverse
        self._free = list(reversed(range(self.capacity)))

    def hide(self) -> None:
        """Starts a new tree. New requests find nothing, while running requests keep the slots that they have."""
        self.root -= 1

    def begin_step(self) -> None:
        """Unpins every slot."""
        self._step += 1

    def pin(self, slots: np.ndarray) -> None:
        """Keeps these slots through this step. They must be a whole path from the root."""
        self._last_used[slots] = self._step

    def room(self) -> int:
        """Returns how many slots are not pinned."""
        return int(np.count_nonzero(self._last_used != self._step))

    def find(self, parent: int, token: int) -> int | None:
        """Returns a node's slot, or None if the tree has no such node."""
        return self._children.get((parent, token))

    def add(self, parent: int, token: int, position: int) -> int | None:
        """Returns a pinned slot for a new node, or None if all slots are pinned."""
        if not self._free:
            self._evict()
            if not self._free:
                return None
        slot = self._free.pop()
        self._children[parent, token] = slot
        self._edges[slot] = (parent, token)
        self.positions[slot] = position
        self._last_used[slot] = self._step
        return slot

    def _evict(self) -> None:
        """Frees some slots, unless all are pinned."""
        unused = np.flatnonzero(self._last_used < self._step - 1)  # the last step's requests are likely still running
        if not len(unused):  # take from running requests that come later in this step; they will recompute
            unused = np.flatnonzero(self._last_used < self._step)
        # Oldest first and then deepest first, so that no node outlives its parent.
        order = np.lexsort((-self.positions[unused], self._last_used[unused]))
        count = self.capacity // _EVICTION_DIVISOR + 1
        self._free = unused[order[:count]].tolist()
        for slot in self._free:
            edge = self._edges.pop(slot)
            del self._children[edge]
        if self._free:
            self.epoch += 1
