"""Functions for `agent.tools`: first some that work, and then some with a mistake."""

import asyncio
import functools
import sys
import threading
from typing import Literal

import torch

meeting = threading.Barrier(3)


def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str, times: int = 1) -> str:
    """Repeats a text.

    Args:
        text: The text.
        times: How often.
    """
    return text * times


def pick(unit: Literal["m", "km"] | None, sizes: list[float | None]) -> dict:
    """Returns its arguments.

    Args:
        unit: A unit.
        sizes: Some sizes.
    """
    return {"unit": unit, "sizes": sizes}


def meet() -> str:
    """Returns once three calls are running."""
    meeting.wait(30)
    return "plain"


async def meet_late() -> str:
    """Returns after the others, once three calls are running."""
    await asyncio.to_thread(meeting.wait, 30)
    await asyncio.sleep(0.05)
    return "async"


def misbehave(how: str) -> object:
    """Fails, or returns what is hard to show.

    Args:
        how: In which way.
    """
    ways = {
        "divide": lambda: 1 / 0,
        "exit": lambda: sys.exit(3),
        "search": lambda: next(iter(())),
        "huge": lambda: 10**5000,
        "surrogate": lambda: "a\ud800b",
    }
    return ways[how]()


@functools.cache
def cached(a: int) -> int:
    """Doubles a number.

    Args:
        a: The number.
    """
    return 2 * a


twice = cached


def no_hint(a) -> int:
    """Has no hint.

    Args:
        a: A number.
    """


def no_docstring(a: int) -> int: ...


def undescribed(a: int) -> int:
    """Does not describe its parameter."""


def takes_rest(**rest: int) -> int:
    """Takes any arguments.

    Args:
        rest: Numbers.
    """


def takes_tensor(a: torch.Tensor) -> int:
    """Takes what JSON cannot hold.

    Args:
        a: A tensor.
    """
