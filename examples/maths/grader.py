"""math-verify bounds its work with signal.alarm, which needs a main thread. So it runs in other processes."""

import asyncio
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from math_verify import parse, verify

_GRADERS = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


async def is_correct(reply: str, answer: object) -> bool:
    """Returns whether the reply's final expression has the same value as the answer."""
    return await asyncio.wrap_future(_GRADERS.submit(_verify, reply, answer))


def _verify(reply: str, answer: object) -> bool:
    return verify(parse(f"${answer}$"), parse(reply))
