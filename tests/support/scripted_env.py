"""Plays an Env against given replies, and checks that exactly those train."""

from instar.agents import StepEnvRunner
from instar.agents.runner import Rollout, outcome_of
from instar.tokens.chat import ChatFormat
from instar_protocol.messages import FailedEpisode, Prompt, Sampling, Task, Tokens
from tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


async def run(env, *replies, prompt=None, tokenizer=TOKENIZER, max_length=1000, max_turns=10, requests=None):
    requests = [] if requests is None else requests
    chat = ChatFormat(tokenizer)

    async def generate(context, sampling):
        reply = replies[len(requests)]
        reply = chat.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        reply = reply[: sampling.max_tokens]
        requests.append((context.token_ids().tolist(), sampling, reply))
        finish = "stop_token" if reply[-1] in sampling.stop_token_ids else "length"
        return Tokens("r", 0, reply, [-0.5] * len(reply), [len(requests)] * len(reply), finish)

    task = Task("t", "train", prompt or Prompt("hi"), 1, Sampling(200, 0.7), max_length, 0, 0)
    rollout = Rollout("e", task, chat, max_turns, generate)
    outcome = await outcome_of(StepEnvRunner(env).run(rollout), rollout)
    episode = outcome if isinstance(outcome, FailedEpisode) else outcome[0].episode
    if not isinstance(episode, FailedEpisode):  # each reply trains once, after exactly what the engine saw
        for turn, (context, _, reply) in zip(episode.turns, requests, strict=True):
            segment = episode.segments[turn.segment]
            assert segment.token_ids[: turn.end].tolist() == context + reply
            assert segment.loss_mask[turn.start : turn.end].all()
        assert sum(s.loss_mask.sum() for s in episode.segments) == sum(len(reply) for *_, reply in requests)
    return episode
