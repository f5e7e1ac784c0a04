"""`ctx.once`: runs a function, or returns the result that the journal has for the same call."""

import functools
from collections.abc import Callable
from typing import Any

from instar.agents.journal.digests import digest
from instar.agents.journal.inputs import Inputs
from instar.agents.journal.replay import Journal
from instar.agents.journal.values import pack, put_together, take_apart, unpack
from instar.agents.runner import call_user
from instar_protocol.errors import InstarError


async def once(journal: Journal, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns the call's result, or raises its exception. Both come from the journal if it has them."""
    if not callable(function):
        raise InstarError(f"once takes a function and its arguments, as in once(run, 'ls'), not {function!r:.100}")
    call = functools.partial(function, *args, **kwargs)
    name = getattr(call.func, "__qualname__", type(call.func).__qualname__)
    raised: Exception | None = None

    async def run() -> bytes:
        nonlocal raised
        try:
            outcome = {"value": await call_user(call)}
        except Exception as error:
            if (parts := take_apart(error)) is None:
                raise
            raised = error
            outcome = {"error": parts}
        return pack(outcome, f"the result of {name.rpartition('.')[2]}")

    outcome = unpack(await journal.result("once", digest(b"once", name.encode()), run, Inputs(call)))
    if "error" in outcome:
        raise raised or put_together(outcome["error"])
    return outcome["value"]
