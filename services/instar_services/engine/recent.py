"""Keeps an engine's recent replies, so that a request which comes again is not sampled again.

A reply can be lost after it has left the engine: with a router, the bus or a pool. The retry, or the replayed episode,
then asks the same. What was sampled for it is still a true sample, under the versions that it is stamped with.
"""

import contextlib
import hashlib
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np

from instar_protocol.codec import decode, encode
from instar_protocol.messages import Generate, Tokens

Sample = Callable[[Generate], AsyncGenerator[Tokens, None]]

_KEEP_SECONDS = 90.0  # in which a dead pool's tasks go to another pool, with room for that one's start
_MAX_BYTES = 256 * 2**20


@dataclass(frozen=True)
class _Start:
    """Where a request has taken up its reply."""

    given: list[int]  # what earlier attempts had sampled
    experts_from: int | None

    @classmethod
    def of(cls, request: Generate) -> "_Start":
        return cls(request.token_ids[len(request.token_ids) - request.sampled :].tolist(), request.experts_from)


@dataclass
class _OpenReply:
    start: _Start
    tokens: Tokens  # without experts, since to join those at each token would take long
    experts: list[np.ndarray] = field(default_factory=list)

    def add(self, chunk: Tokens) -> None:
        self.tokens.extend(chunk)
        self.tokens.experts = None
        if chunk.experts is not None:
            self.experts.append(chunk.experts)

    def whole(self) -> Tokens:
        return msgspec.structs.replace(self.tokens, experts=np.concatenate(self.experts) if self.experts else None)


@dataclass(frozen=True)
class _EndedReply:
    start: _Start
    data: bytes  # the encoded tokens, which take less memory than lists
    ended_at: float

    def whole(self) -> Tokens:
        tokens = decode(self.data)
        assert isinstance(tokens, Tokens)
        return tokens


class RecentReplies:
    """Stands in front of a backend's `generate`."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._open: dict[bytes, _OpenReply] = {}
        self._ended: OrderedDict[bytes, _EndedReply] = OrderedDict()  # oldest first
        self._bytes = 0

    async def generate(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        """Yields what was already sampled for this request, if anything, and then has the rest sampled."""
        key = _key(request)
        reply = _OpenReply(_Start.of(request), Tokens("", request.sampled))
        earlier = self._open.get(key) or self._ended.get(key)
        known = _rest(earlier.start, earlier.whole(), reply.start) if earlier and request.affinity else None
        self._open[key] = reply
        try:
            if known:
                reply.add(known)
                yield known
                if known.finish:
                    return
                request = request.after(known.token_ids, 0 if known.experts is None else len(known.experts))
            async with contextlib.aclosing(self._sample(request)) as chunks:
                async for chunk in chunks:
                    reply.add(chunk)
                    yield chunk
        finally:
            if self._open.get(key) is reply:  # or else a later attempt has taken over
                self._keep(key, self._open.pop(key))

    def _keep(self, key: bytes, reply: _OpenReply) -> None:
        now = time.monotonic()
        if replaced := self._ended.pop(key, None):
            self._bytes -= len(replaced.data)
        self._ended[key] = _EndedReply(reply.start, encode(reply.whole()), now)
        self._bytes += len(self._ended[key].data)
        while self._ended:
            oldest = next(iter(self._ended.values()))
            if self._bytes <= _MAX_BYTES and now - oldest.ended_at <= _KEEP_SECONDS:
                break
            self._ended.popitem(last=False)
            self._bytes -= len(oldest.data)


def _key(request: Generate) -> bytes:
    """Is equal for all attempts at one request. The affinity names its task, and the seed its episode and call."""
    context = request.token_ids[: len(request.token_ids) - request.sampled]
    asked = (request.affinity, request.seed, request.sampling, request.min_version, request.images, request.forced)
    return hashlib.blake2b(msgspec.msgpack.encode([*asked, request.forced_supports, context.tobytes()])).digest()


def _rest(earlier: _Start, sampled: Tokens, now: _Start) -> Tokens | None:
    """Returns the part of an earlier attempt's tokens that goes on from where this one starts, if there is any."""
    skipped = len(now.given) - len(earlier.given)
    if not 0 <= skipped < len(sampled.token_ids) or earlier.given + sampled.token_ids[:skipped] != now.given:
        return None
    if (earlier.experts_from is None) != (now.experts_from is None):
        return None
    experts = sampled.experts
    skipped_rows = (now.experts_from or 0) - (earlier.experts_from or 0)
    if not 0 <= skipped_rows <= (0 if experts is None else len(experts)):
        return None
    return Tokens(
        "",
        len(now.given),
        sampled.token_ids[skipped:],
        sampled.logprobs[skipped:],
        sampled.versions[skipped:],
        sampled.finish,
        experts=None if experts is None or skipped_rows == len(experts) else experts[skipped_rows:],
        supports=sampled.supports[skipped:],
        top_logprobs=sampled.top_logprobs[skipped:],
    )
