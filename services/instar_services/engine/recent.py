"""Keeps an engine's recent replies, so that a request which comes again is not sampled again.

A reply can be lost after it has left the engine: with a router, the bus or a pool. The retry, or the replayed episode,
then asks the same. What was sampled for it is still a true sample, under the versions that it is stamped with.
A dead router or pool cancels nothing, so the earlier attempt may still be running. The two then share its sampling.
"""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

import msgspec
import numpy as np

from instar_protocol.codec import decode, encode
from instar_protocol.messages import Generate, Tokens

Sample = Callable[[Generate], AsyncGenerator[Tokens, None]]

_KEEP_SECONDS = 90.0  # in which a dead pool's tasks go to another pool, with room for that one's start
_MAX_BYTES = 256 * 2**20  # of the replies that no request is reading


@dataclass(frozen=True)
class _Start:
    """Where a request has taken up its reply."""

    given: list[int]  # what earlier attempts had sampled
    experts_from: int | None

    @classmethod
    def of(cls, request: Generate) -> "_Start":
        return cls(request.token_ids[len(request.token_ids) - request.sampled :].tolist(), request.experts_from)


@dataclass
class _Place:
    """How much of a reply one request has had, counted from the reply's start."""

    tokens: int = 0
    expert_rows: int = 0

    def advance(self, chunk: Tokens) -> None:
        self.tokens += len(chunk.token_ids)
        self.expert_rows += 0 if chunk.experts is None else len(chunk.experts)


class _Reply:
    """What has been sampled of one reply. Whichever of its readers has had it all asks the backend for more."""

    def __init__(self, start: _Start) -> None:
        self.start = start
        self.readers = 0
        self.end = _Place()
        self.sampling = asyncio.Lock()
        self.source: AsyncGenerator[Tokens, None] | None = None
        self._tokens = Tokens("", len(start.given))  # without experts, since to join those at each token is slow
        self._experts: list[np.ndarray] = []

    def add(self, chunk: Tokens) -> None:
        self.end.advance(chunk)
        self._tokens.extend(chunk)
        self._tokens.experts = None
        if chunk.experts is not None:
            self._experts.append(chunk.experts)

    def place_of(self, start: _Start) -> _Place | None:
        """Returns where a request with this start goes on, or None if this is not its reply."""
        tokens = len(start.given) - len(self.start.given)
        rows = (start.experts_from or 0) - (self.start.experts_from or 0)
        is_within = 0 <= tokens <= self.end.tokens and 0 <= rows <= self.end.expert_rows
        if not is_within or (start.experts_from is None) != (self.start.experts_from is None):
            return None
        return _Place(tokens, rows) if self.start.given + self._tokens.token_ids[:tokens] == start.given else None

    def has_more_than(self, place: _Place) -> bool:
        return place != self.end or self._tokens.finish is not None

    def after(self, place: _Place) -> Tokens:
        """Returns all that follows the place, as one chunk."""
        latest_first = []
        missing_rows = self.end.expert_rows - place.expert_rows
        for rows in reversed(self._experts):
            if missing_rows <= 0:
                break
            latest_first.append(rows[-missing_rows:])
            missing_rows -= len(rows)
        tokens = self._tokens
        return Tokens(
            "",
            tokens.offset + place.tokens,
            tokens.token_ids[place.tokens :],
            tokens.logprobs[place.tokens :],
            tokens.versions[place.tokens :],
            tokens.finish,
            experts=np.concatenate(latest_first[::-1]) if latest_first else None,
            supports=tokens.supports[place.tokens :],
            top_logprobs=tokens.top_logprobs[place.tokens :],
        )


@dataclass(frozen=True)
class _KeptReply:
    start: _Start
    data: bytes  # the encoded tokens, which take less memory than lists
    kept_at: float

    def open(self) -> _Reply:
        tokens = decode(self.data)
        assert isinstance(tokens, Tokens)
        reply = _Reply(self.start)
        reply.add(tokens)
        return reply


class RecentReplies:
    """Stands in front of a backend's `generate`."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._open: dict[bytes, _Reply] = {}
        self._kept: OrderedDict[bytes, _KeptReply] = OrderedDict()  # oldest first
        self._bytes = 0

    def generate(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        """Yields what was already sampled for this request, if anything, and then has the rest sampled."""
        return self._read(request) if request.affinity else self._sample(request)  # nothing else names its task

    async def _read(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        key = _key(request)
        reply, place = self._find(key, _Start.of(request))
        first = _Place(place.tokens, place.expert_rows)
        self._open[key] = reply
        reply.readers += 1
        try:
            while True:
                async with reply.sampling:
                    if reply.has_more_than(place):
                        chunk = reply.after(place)
                    else:
                        chunk = await self._sample_more(reply, request, first)
                place.advance(chunk)
                yield chunk
                if chunk.finish:
                    return
        finally:
            reply.readers -= 1
            if not reply.readers:
                if self._open.get(key) is reply:  # or else a request with another start has taken the key
                    self._keep(key, self._open.pop(key))
                if reply.source:
                    await reply.source.aclose()

    def _find(self, key: bytes, start: _Start) -> tuple[_Reply, _Place]:
        self._forget_oldest()
        earlier = self._open.get(key) or (self._kept[key].open() if key in self._kept else None)
        if earlier and (place := earlier.place_of(start)):
            return earlier, place
        return _Reply(start), _Place()

    async def _sample_more(self, reply: _Reply, request: Generate, first: _Place) -> Tokens:
        """`first` is where the request took up the reply."""
        if reply.source is None:
            rows = reply.end.expert_rows - first.expert_rows
            reply.source = self._sample(request.after(reply.after(first).token_ids, rows))
        try:
            chunk = await anext(reply.source)
        except BaseException:  # also this reader's cancellation ends the source, so another reader starts a new one
            reply.source = None
            raise
        reply.add(chunk)
        return chunk

    def _keep(self, key: bytes, reply: _Reply) -> None:
        if replaced := self._kept.pop(key, None):
            self._bytes -= len(replaced.data)
        self._kept[key] = _KeptReply(reply.start, encode(reply.after(_Place())), time.monotonic())
        self._bytes += len(self._kept[key].data)
        self._forget_oldest()

    def _forget_oldest(self) -> None:
        while self._kept:
            oldest = next(iter(self._kept.values()))
            if self._bytes <= _MAX_BYTES and time.monotonic() - oldest.kept_at <= _KEEP_SECONDS:
                break
            self._kept.popitem(last=False)
            self._bytes -= len(oldest.data)


def _key(request: Generate) -> bytes:
    """Is equal for all attempts at one request. The affinity names its task, and the seed its episode and call."""
    context = request.token_ids[: len(request.token_ids) - request.sampled]
    asked = (request.affinity, request.seed, request.sampling, request.min_version, request.images, request.forced)
    return hashlib.blake2b(msgspec.msgpack.encode([*asked, request.forced_supports, context.tobytes()])).digest()
