"""What the libraries' runners share: the task that a row chooses, its chat, and its own random numbers."""

import contextlib
import copy
import difflib
import random
import threading
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from instar.tokens.messages import Messages
from instar_protocol.errors import InstarError

_global_generators = threading.Lock()


def task_of(row: dict[str, Any], args: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """Returns the row's seed, and a copy of the config's arguments with the row's own `env_args` over them."""
    if "seed" not in row:
        raise InstarError(f"a prompt for agent.env needs a seed in its row, which has {sorted(row)}")
    return row["seed"], copy.deepcopy(args | (row.get("env_args") or {}))


def opening(system_prompt: str | None, text: str) -> Messages:
    """Returns the chat that shows the model a text."""
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    return [*system, {"role": "user", "content": text}]


def check_known(name: str, known: Collection[str]) -> None:
    """Raises InstarError, with the likeliest names, unless the library has this one."""
    if name not in known:
        closest = difflib.get_close_matches(name, known, cutoff=0)
        raise InstarError(f"the library has no {name!r}. The closest are {', '.join(closest)}")


class OwnRandomness:
    """One episode's state of Python's and NumPy's global generators, which some libraries seed and draw from."""

    def __init__(self, seed: int) -> None:
        self._states = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Lends the global generators to this episode. Other episodes wait, so use it in a thread."""
        with _global_generators:
            outer = _swap_states(self._states)
            try:
                yield
            finally:
                self._states = _swap_states(outer)


def _swap_states(states: tuple[Any, Any]) -> tuple[Any, Any]:
    previous = random.getstate(), np.random.get_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    return previous
