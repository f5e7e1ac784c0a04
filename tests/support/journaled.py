"""Plays attempts at an episode through its journal, as a worker does. The model is scripted: a seed gives a reply."""

import asyncio
import random
from dataclasses import dataclass, field

import openai
from msgspec.structs import replace

from chats import chat_format
from instar.agents import ChatAgent, ChatAgentRunner, StepEnvRunner
from instar.agents.journal.replay import Journal
from instar.agents.runner import Runner, outcome_of
from instar.sampling.supports import pack_support
from instar.tokens.token_tree import checksum
from instar_protocol.codec import decode, encode
from instar_protocol.messages import FailedEpisode, Group, JournalRecord, Prompt, Sampling, Task, Tokens
from instar_services.agent_pool.loading import Kit
from instar_services.agent_pool.playing import make_rollout, play_episode

CHAT = chat_format()


@dataclass
class Attempt:
    records: list  # the whole journal, encoded
    requests: list = field(default_factory=list)  # that reached the model
    episodes: list = field(default_factory=list)  # one for each player, as the trainer receives them
    error: str = ""

    @property
    def episode(self):
        assert not self.error, self.error
        [episode] = self.episodes
        return episode


def kit_of(agent):
    if not isinstance(agent, Runner):
        agent = ChatAgentRunner(agent) if issubclass(agent, ChatAgent) else StepEnvRunner(agent)
    return Kit(agent, CHAT, CHAT, 32, False, [], 8)


async def attempt(agent, after=None, *, dies_at=None, prompt=None, seed=0, version=0, replies=None, **sampling):
    """Plays an episode with the journal of the attempt `after`. It dies when it would store entry number `dies_at`."""
    made = Attempt(list(after.records) if after else [])
    prompt = prompt or Prompt("hi")
    task = decode(encode(Task(f"t{seed}", "train", prompt, 1, Sampling(50, 1.0, **sampling), 4000, seed, 0)))

    async def store(entry):
        if dies_at is not None and len(made.records) >= dies_at:
            playing.get_loop().call_soon_threadsafe(playing.cancel)  # the chat server has a loop of its own
            await asyncio.Event().wait()
        made.records.append(encode(JournalRecord(0, 0, entry)))

    async def ask_model(request, entry, on_tokens):
        made.requests.append(request)
        rng = random.Random(request.seed)
        await asyncio.sleep(rng.random() / 100)  # so that concurrent calls end in any order
        token_ids = CHAT.encode_more(f"{replies.pop(0) if replies else rng.randrange(10**6)}<|im_end|>")
        logprobs = [-rng.randrange(1, 64) / 16 for _ in token_ids]
        reply = Tokens(request.request_id, 0, token_ids, logprobs, [version] * len(token_ids), "stop_token")
        reply.checksum = checksum([*request.token_ids, *token_ids])
        if request.sampling.cuts:
            reply.supports = [pack_support([0, token]) for token in token_ids]
        if on_tokens:
            on_tokens(reply)
        await store(replace(entry, reply=reply))
        return reply

    kit = kit_of(agent)
    journal = Journal([decode(record).entry for record in made.records], task.prompt.fork, store)
    rollout = make_rollout(kit, task, 0, journal, ask_model)
    playing = asyncio.create_task(outcome_of(play_episode(kit, rollout), rollout))
    await asyncio.wait([playing], timeout=20)
    if playing.cancelled():
        made.error = "it died"
    elif isinstance(outcome := playing.result(), FailedEpisode):
        made.error = outcome.error
    else:
        made.episodes = decode(encode(Group("t", "train", prompt, [side.episode for side in outcome]))).episodes
    return made


def trained(episode):
    """Returns, for each turn, its context and all that the trainer reads of its reply."""
    turns = []
    for turn in episode.turns:
        segment = episode.segments[turn.segment]
        assert segment.loss_mask[turn.start : turn.end].all()
        columns = (segment.token_ids, segment.logprobs, segment.versions)
        reply = [column[turn.start : turn.end].tolist() for column in columns]
        turns.append((segment.token_ids[: turn.start].tolist(), *reply))
    assert sum(segment.loss_mask.sum() for segment in episode.segments) == sum(len(turn[1]) for turn in turns)
    return turns


async def say(player, *texts, model="policy", **options):
    """Sends a chat whose turns alternate from the user's, and returns the text of each choice, joined by spaces."""
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    async with openai.AsyncOpenAI(base_url=player.base_url, api_key=player.api_key, max_retries=0) as client:
        answer = await client.chat.completions.create(model=model, messages=messages, **options)
        if options.get("stream"):
            return "".join([chunk.choices[0].delta.content or "" async for chunk in answer])
    return " ".join(choice.message.content for choice in answer.choices)
