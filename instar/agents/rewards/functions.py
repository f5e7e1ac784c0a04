"""Tells a reward function's form from its parameters, and calls it with what those name."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from instar.agents.runner import call_user
from instar.data.user_files import users_traceback
from instar_protocol.errors import InstarError

Form = Literal["instar", "trl", "verl"]

_OWN_PARAMETERS = {
    "reply",
    "messages",
    "opening",
    "prompt",
    "label",
    "row",
    "finish_reason",
    "reply_tokens",
    "player",
    "ctx",
}
_TRL_PARAMETERS = {"completions", "completion_ids", "prompts"}
_VERL_PARAMETERS = {"solution_str"}


@dataclass(frozen=True)
class RewardFunction:
    """A user's function, with the config's `args` bound.

    Attributes:
        name: Its name in errors, in `Episode.reward_parts` and in the metrics.
        form: Whose convention it follows. Only TRL's takes a whole group.
        named: The parameters that it names, each with whether it is required.
        takes_rest: Whether it has `**kwargs`.
    """

    name: str
    function: Callable[..., Any]
    form: Form
    named: Mapping[str, bool]
    takes_rest: bool

    @classmethod
    def of(
        cls, name: str, function: Callable[..., Any], args: Mapping[str, Any], form: Form | None = None
    ) -> "RewardFunction":
        """Reads the function's signature. A factory, such as TRL's `get_…_reward`, is first called with `args`."""
        signature = inspect.signature(function)
        try:
            signature.bind_partial(**args)
        except TypeError as error:
            raise InstarError(f"the reward function {name} does not take its args: {error}") from None

        parameters = [each for each in signature.parameters.values() if each.name not in args]
        if any(each.kind == each.POSITIONAL_ONLY for each in parameters):
            raise InstarError(f"the reward function {name} must take its arguments by name")
        takes_rest = any(each.kind == each.VAR_KEYWORD for each in parameters)
        by_name = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        named = {each.name: each.default is each.empty for each in by_name}

        names_an_input = named.keys() & (_OWN_PARAMETERS | _TRL_PARAMETERS | _VERL_PARAMETERS)
        if not (names_an_input or takes_rest or any(named.values())):
            return cls.of(name, _make(name, function, args), {}, form)
        return cls(name, functools.partial(function, **args), form or _form(named), named, takes_rest)

    async def call(self, offered: Mapping[str, Any], on_request: Mapping[str, Any]) -> Any:
        """Calls the function with the values that it names. `**kwargs` gets the rest of `offered`."""
        known = {**on_request, **offered}
        for parameter, is_required in self.named.items():
            if is_required and parameter not in known:
                raise InstarError(f"it asks for {parameter!r}, but there is only {', '.join(sorted(known))}")
        arguments = {parameter: known[parameter] for parameter in self.named if parameter in known}
        if self.takes_rest:
            assert isinstance(self.function, functools.partial)
            arguments |= {name: value for name, value in offered.items() if name not in self.function.keywords}

        if self.form == "instar":
            return await call_user(functools.partial(self.function, **arguments))
        # TRL and verl call on the main thread. In any other, math-verify's alarm raises, and many graders then give 0.
        with _outside_event_loop():
            result = self.function(**arguments)
        return await result if inspect.isawaitable(result) else result


@contextlib.contextmanager
def _outside_event_loop() -> Iterator[None]:
    """Hides the agents' loop from a plain function, which may start its own with `asyncio.run`."""
    loop = asyncio.get_running_loop()
    with contextlib.closing(asyncio.new_event_loop()) as spare:
        asyncio._set_running_loop(None)
        asyncio.set_event_loop(spare)
        try:
            yield
        finally:
            asyncio.set_event_loop(loop)
            asyncio._set_running_loop(loop)


def _form(named: Mapping[str, bool]) -> Form:
    if named.keys() & _TRL_PARAMETERS:
        return "trl"
    return "verl" if named.keys() & _VERL_PARAMETERS else "instar"


def _make(name: str, factory: Callable[..., Any], args: Mapping[str, Any]) -> Callable[..., Any]:
    try:
        function = factory(**args)
    except Exception as error:
        raise InstarError(f"the reward function {name} could not be made:\n{users_traceback(error)}") from None
    if not callable(function):
        raise InstarError(f"the reward function {name} asks for nothing: give it a parameter such as `reply`")
    return function
