"""The tool loop: an `Env` that answers each reply's calls, and ends at the first reply that makes none."""

import asyncio
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from instar.agents.env import Env, StepEnvRunner
from instar.agents.journal.inputs import OfThisAttempt
from instar.agents.journal.once import once
from instar.agents.result import Result
from instar.agents.runner import Rollout, Runner
from instar.agents.tools.functions import FunctionTool
from instar.agents.tools.source import ToolError, ToolSource
from instar.agents.transcript import Side
from instar.tokens.messages import Message, Messages, Tools
from instar.tokens.replies import Parser
from instar_protocol.errors import InstarError

MAX_RESULT_CHARACTERS = 8000


class ToolRunner(Runner):
    """Plays episodes in which the model may call the sources' tools. It gives no reward."""

    def __init__(self, sources: Sequence[ToolSource]) -> None:
        self._schemas = [schema for source in sources for schema in source.schemas]
        self._sources: dict[str, ToolSource] = {}  # by the tool's name
        for source in sources:
            for name in _names(source.schemas):
                if name in self._sources:
                    origins = f"{self._sources[name].origin} and {source.origin}"
                    raise InstarError(f"agent.tools has two tools called {name!r}, from {origins}")
                self._sources[name] = source

    async def run(self, rollout: Rollout) -> list[Side]:
        """Plays one episode. A prompt with tools of its own offers only those, in its own words."""
        schemas = rollout.task.prompt.tools or self._schemas
        for name in _names(schemas):
            if name not in self._sources:
                raise InstarError(f"a row's tools name {name!r}, but agent.tools has only {', '.join(self._sources)}")
        sources = {name: self._sources[name] for name in _names(schemas)}

        class ThisLoop(_ToolLoop):  # an Env is made without arguments
            def __init__(self) -> None:
                super().__init__(sources, schemas, rollout)

        prompt = msgspec.structs.replace(rollout.task.prompt, tools=schemas)
        task = msgspec.structs.replace(rollout.task, prompt=prompt)
        return await StepEnvRunner(ThisLoop).run(dataclasses.replace(rollout, task=task))


class _ToolLoop(Env, OfThisAttempt):
    def __init__(self, sources: Mapping[str, ToolSource], schemas: Tools, rollout: Rollout) -> None:
        self._sources = sources
        self._sessions = {source: source.session() for source in set(sources.values())}
        self._schemas = schemas
        self._chat = rollout.chat
        self._journal = rollout.journal
        self._counts = {"tool_calls": 0, "tool_errors": 0}

    async def step(self, state: dict[str, Any]) -> Result:
        calls = state["action_message"].get("tool_calls")
        results: Messages = []
        if calls:
            results = await self._answer_all([call["function"] for call in calls])
        elif self._has_broken_call(state):
            self._counts["tool_calls"] += 1
            cause = "was cut off at the token limit" if state["finish_reason"] == "length" else "could not be parsed"
            results = [self._report_error("unknown", f"a tool call {cause}, so no tool was run")]
        return Result(observation=results, terminated=not results, info=dict(self._counts))

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._sessions.values()))

    async def _answer_all(self, calls: list[dict[str, Any]]) -> Messages:
        """Runs the calls at once, and returns their results in the calls' order."""
        self._counts["tool_calls"] += len(calls)
        answers = [asyncio.create_task(self._answer(call["name"], call["arguments"])) for call in calls]
        try:
            return await asyncio.gather(*answers)
        finally:
            for answer in answers:  # one call may have failed the episode
                answer.cancel()

    async def _answer(self, name: str, arguments: dict[str, Any]) -> Message:
        if name not in self._sources:
            return self._report_error(name, f"there is no tool {name!r}. The tools are: {', '.join(self._sources)}")
        try:
            # An MCP server keeps state for the episode, which a replay can only build up by calling it again.
            if isinstance(self._sources[name], FunctionTool):
                return await once(self._journal, self._call, name, arguments)
            return await self._call(name, arguments)
        except ToolError as error:
            return self._report_error(name, str(error))

    async def _call(self, name: str, arguments: dict[str, Any]) -> Message:
        return _tool_message(name, await self._sessions[self._sources[name]].call(name, arguments))

    def _report_error(self, name: str, problem: str) -> Message:
        """Counts an error, and returns the message that tells the model of it."""
        self._counts["tool_errors"] += 1
        return _tool_message(name, f"Error: {problem}")

    def _has_broken_call(self, state: dict[str, Any]) -> bool:
        """Returns whether a reply with no valid call has begun one. Its parsed message holds that as plain text."""
        stream = Parser(self._chat, state["observation_text"], self._schemas).stream()
        try:
            events = stream.feed(state["action_text"])
            _, last_events = stream.finalize()
        except Exception:  # the parser raises whatever the broken call's format does
            return True
        return any(event["field"] == "tool_calls" for event in events + last_events)


def _names(schemas: Tools) -> list[str]:
    return [schema.get("function", schema).get("name") for schema in schemas]


def _tool_message(name: str, text: str) -> Message:
    """Returns a result as a message. A long one keeps its start and its end."""
    excess = len(text) - MAX_RESULT_CHARACTERS
    if excess > 0:
        half = MAX_RESULT_CHARACTERS // 2
        text = f"{text[:half]}\n[{excess} characters left out]\n{text[-half:]}"
    text = text.encode(errors="replace").decode()  # a tokenizer refuses half of a surrogate pair
    return {"role": "tool", "name": name, "content": text}
