"""What answers a tried episode's calls: a script, or the model itself."""

import asyncio
import contextlib
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec

from instar.engines.interface import Engine
from instar.engines.requests import finish_of
from instar_protocol.errors import InstarError
from instar_protocol.messages import Generate, JournalEntry, Tokens
from instar_services.agent_pool.loading import Kit
from instar_services.agent_pool.playing import OnTokens
from instar_services.config import Config, EngineConfig
from instar_services.engine.loading import load_engine


class ScriptedModel:
    """Answers each call with the next of the given texts, and ends that as an engine would.

    Attributes:
        unused: The texts that no call has asked for.
    """

    def __init__(self, kit: Kit, replies: Sequence[str]) -> None:
        self.unused = deque(replies)
        self._kit = kit

    async def __call__(self, request: Generate, entry: JournalEntry, on_tokens: OnTokens) -> Tokens:
        """Returns the reply, which `on_tokens` gets as one chunk."""
        if not self.unused:
            raise InstarError("the agent asks for a reply that is neither given nor recorded: add a --reply")
        chat = self._kit.frozen_chat if request.frozen else self._kit.chat
        assert chat
        reply = Tokens(request.request_id, offset=0)
        for token in [*chat.encode_more(self.unused.popleft()), *_end_of_turn(chat.tokenizer, request)]:
            reply.extend(Tokens(request.request_id, 0, [token], logprobs=[0.0], versions=[0]))
            reply.finish = finish_of(reply.token_ids, len(reply.token_ids), request.sampling, chat.tokenizer)
            if reply.finish:
                break
        if reply.finish is None:
            raise InstarError("this model has no token that ends a reply, so a --reply must end with a stop string")
        if on_tokens:
            on_tokens(reply)
        return reply


def _end_of_turn(tokenizer: Any, request: Generate) -> list[int]:
    """A model may have several stop tokens, of which the tokenizer's own is the usual one."""
    stop_token_ids = request.sampling.stop_token_ids
    return [tokenizer.eos_token_id] if tokenizer.eos_token_id in stop_token_ids else stop_token_ids[:1]


class LoadedModel:
    """Answers from built-in engines in this process. Make it on the event loop that is to run them."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._engines: dict[bool, Engine] = {}  # by whether its model is the frozen one

    async def __call__(self, request: Generate, entry: JournalEntry, on_tokens: OnTokens) -> Tokens:
        """Samples a reply. A chat agent's calls come from the chat server's event loop."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._sample(request, on_tokens), self._loop))

    async def engine(self, frozen: bool) -> Engine:
        """Returns a model's engine, and loads that at its first use."""
        if frozen not in self._engines:
            config = self._config.for_frozen() if frozen else self._config
            print(f"Loading {config.model.name}", file=sys.stderr)
            # vLLM would start processes of its own, and take minutes.
            settings = EngineConfig(backend="builtin", cache_tokens=config.rollout.max_length)
            engine = load_engine(msgspec.structs.replace(config, engine=settings), "127.0.0.1")
            await engine.keep_loaded_weights()
            self._engines[frozen] = engine
        return self._engines[frozen]

    async def _sample(self, request: Generate, on_tokens: OnTokens) -> Tokens:
        engine = await self.engine(request.frozen)
        reply = Tokens(request.request_id, offset=0)
        async with contextlib.aclosing(engine.generate(request)) as chunks:
            async for chunk in chunks:
                reply.extend(chunk)
                if on_tokens:
                    on_tokens(chunk)
        return reply
