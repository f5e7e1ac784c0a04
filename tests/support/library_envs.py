"""Plays an `agent.env` from its config, as a worker does. A function of the prompt's text stands in for the model."""

import asyncio
from dataclasses import dataclass

from instar.agents.runner import Rollout, outcome_of
from instar.data.seeded import seeded_prompt
from instar.tokens.chat import ChatFormat
from instar.tokens.token_tree import checksum
from instar_protocol.messages import Sampling, Task, Tokens
from instar_services.agent_pool.loading import _stock_runner
from instar_services.config import load_config
from tiny import tiny_tokenizer

CHAT = ChatFormat(tiny_tokenizer())
CHAT.context_limit = 10_000


def config_of(folder, env, text="", model="unused"):
    (folder / "run.toml").write_text(f"run.dir = 'run'\nmodel.name = '{model}'\nagent.env = '{env}'\n{text}\n")
    return load_config(folder / "run.toml")


def runner_of(folder, env, text=""):
    return _stock_runner(config_of(folder, env, text))


@dataclass
class Played:
    """`episodes` are by player, `error` is that of a failed episode, and `prompts` are what the policy was shown."""

    episodes: dict
    error: str
    prompts: list

    @property
    def episode(self):
        assert not self.error, self.error
        (only,) = self.episodes.values()
        return only

    @property
    def rewards(self):
        assert not self.error, self.error
        return {player: episode.reward for player, episode in self.episodes.items()}


def _model(reply, prompts):
    async def generate(context, sampling, **_):
        seen = context.token_ids().tolist()
        prompts.append(CHAT.decode(seen))
        await asyncio.sleep(0.001)  # lets other episodes in
        ids = CHAT.encode_more((reply(prompts[-1]) if callable(reply) else reply) + "<|im_end|>")
        finish = "length" if len(ids) > sampling.max_tokens else "stop_token"
        ids = ids[: sampling.max_tokens]
        return Tokens("r", 0, ids, [-0.5] * len(ids), [0] * len(ids), finish, checksum=checksum(seen + ids))

    return generate


async def play(runner, reply, seed=0, purpose="train", frozen=None, max_turns=32, **row):
    task = Task("t", purpose, seeded_prompt("env", {"seed": seed, **row}), 1, Sampling(300, 1.0), 10_000, 0, 0)
    prompts = []
    frozen_rollout = frozen and Rollout("e", task, CHAT, max_turns, _model(frozen, []))
    rollout = Rollout("e", task, CHAT, max_turns, _model(reply, prompts), frozen=frozen_rollout)
    outcome = await outcome_of(runner.run(rollout), rollout)
    if isinstance(outcome, list):
        return Played({side.episode.player: side.episode for side in outcome}, "", prompts)
    return Played({}, outcome.error, prompts)
