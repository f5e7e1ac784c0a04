"""Plays the tool loop against given replies, and checks that exactly those train."""

import json
from dataclasses import dataclass

from chats import END, Engine, assert_trains_once, chat_format
from instar.agents.runner import Rollout, outcome_of
from instar.agents.transcript import Side
from instar_protocol.messages import FailedEpisode, Prompt, Sampling, Task

DONE = f"Done.{END}"


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def calling(*calls):
    return "\n".join(calls) + END


@dataclass
class Played:
    side: Side
    engine: Engine

    @property
    def results(self):
        return [message["content"] for message in self.side.transcript.completion if message["role"] == "tool"]

    @property
    def counts(self):
        return self.side.episode.info["tool_calls"], self.side.episode.info["tool_errors"]


async def play(runner, *replies, chat=None, prompt=None, max_tokens=2000, max_turns=10):
    """Returns a `Played`, or else the `FailedEpisode`."""
    engine = Engine(chat or chat_format(), list(replies))
    task = Task("t", "train", prompt or Prompt("hi"), 1, Sampling(max_tokens, 0.7), 50_000, 0, 0)
    rollout = Rollout("e", task, engine.chat, max_turns, engine)
    outcome = await outcome_of(runner.run(rollout), rollout)
    if isinstance(outcome, FailedEpisode):
        return outcome
    (side,) = outcome
    assert_trains_once(side.episode, engine.served)
    return Played(side, engine)
