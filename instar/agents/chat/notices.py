"""Tells the user, once, about a request that is answered otherwise than its sender may expect."""

import logging
import threading

log = logging.getLogger("instar.chat")

MAX_WARNINGS = 100  # in one process. A client chooses the names in them, so they could be endless

_given: set[str] = set()
_lock = threading.Lock()


def warn_once(text: str) -> None:
    """Logs a warning, unless this process has logged the same before. A client's text in it must be `quoted`."""
    with _lock:
        if text in _given or len(_given) >= MAX_WARNINGS:
            return
        _given.add(text)
        log.warning("%s", text)
        if len(_given) == MAX_WARNINGS:
            log.warning("that makes %d different warnings about requests. Further ones are not shown", MAX_WARNINGS)


def warn_left_out(where: str, kind: str) -> None:
    """Warns that the entries of one type in a request's list, such as its tools, do not reach the model."""
    warn_once(f"a request has an entry of the type {quoted(kind)} in {where}, which the model does not get")


def quoted(text: str) -> str:
    """Returns the start of a client's text on one line, with no character that could steer a terminal."""
    return ascii(text[:80])
