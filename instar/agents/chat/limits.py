"""Tells an exception that a limit caused from a fault in the agent.

An episode that fails is left out of training. If a long reply or an endless loop failed its episode, nothing would
train against either. So such an episode ends at a limit, and trains with `agent.limit_reward`.
"""

import subprocess

from instar.agents.chat.session import Session
from instar_protocol.errors import InstarError
from instar_protocol.messages import StopReason

_REFUSAL_PREFIX = 60  # an exception that quotes this many of a refusal's first characters stems from that refusal
# What the OpenAI Agents SDK, LangGraph and Pydantic AI raise at a limit of their own, which may come before ours.
_TURN_LIMIT_ERRORS = ("MaxTurnsExceeded", "GraphRecursionError", "UsageLimitExceeded")
# These come from the agent's code or its surroundings, whatever the model wrote.
_OWN_FAULTS = (ImportError, NameError, OSError, MemoryError, InstarError)
# So does a failed request, as to an outside judge. These are the base classes of the SDKs, httpx and aiohttp.
_REQUEST_ERRORS = {"APIError", "HTTPError", "ClientError"}


def limit_behind(error: Exception, session: Session) -> StopReason | None:
    """Returns the limit that made the agent raise this error, or None if the error is the agent's own."""
    causes = _with_causes(error)
    for cause in causes:
        for refusal, stop_reason in session.refusals.items():
            if refusal[:_REFUSAL_PREFIX] in str(cause):
                return stop_reason
        if session.limit_reached and isinstance(cause, subprocess.CalledProcessError):
            return session.limit_reached  # an agent that is a program has failed after its last call was refused
        if "max_length" in session.refusals.values() and _reports_overflow(cause):
            return "max_length"
        if type(cause).__name__ in _TURN_LIMIT_ERRORS:
            return "max_turns"

    # Libraries share no exception for a cut reply. Many just fail to parse it.
    return None if any(map(_is_own_fault, causes)) else session.cut_by


def _reports_overflow(error: BaseException) -> bool:
    """Claude Code asks for a summary after an overflow. Without one it fails, although its last call had room."""
    return isinstance(error, subprocess.CalledProcessError) and "prompt is too long" in str(error.output).lower()


def _is_own_fault(error: BaseException) -> bool:
    return isinstance(error, _OWN_FAULTS) or any(kind.__name__ in _REQUEST_ERRORS for kind in type(error).__mro__)


def _with_causes(error: BaseException) -> list[BaseException]:
    """Returns the error, those that it is raised from, and those that it holds as a group.

    An error that was merely being handled is not among them: a second error in its handler is a bug in the agent.
    """
    found = [error]
    for each in found:  # the list grows as it is read
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        found += [cause for cause in (each.__cause__, *members) if cause is not None and cause not in found]
    return found
