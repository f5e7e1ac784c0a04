"""The ids of one episode, exactly as the engine saw and sampled them."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from instar_protocol.errors import InstarError
from instar_protocol.messages import NO_VERSION, Group, Image, Segment, Tokens, Turn


def checksum(ids: np.ndarray | list[int], earlier: int = 0) -> int:
    """CRC-32 of token ids, continuing that of the ids before them."""
    return zlib.crc32(np.asarray(ids, "<i4").tobytes(), earlier)


class Context:
    """What an engine is asked to continue: an earlier exchange, if any, and the ids that follow its reply."""

    def __init__(self, added: list[int], parent: "Exchange | None" = None, images: list[Image] | None = None) -> None:
        self.added = np.array(added, np.int32)
        self.parent = parent
        self.added_images = images or []
        self.length: int = len(added) + (parent.end if parent else 0)
        self.routed: int = parent.end - 1 if parent else 0  # inputs whose experts are known already

    def path(self) -> list["Exchange"]:
        """The exchanges before this context, oldest first."""
        path, exchange = [], self.parent
        while exchange:
            path.append(exchange)
            exchange = exchange.context.parent
        return path[::-1]

    def token_ids(self) -> np.ndarray:
        return np.concatenate([*(exchange.token_ids for exchange in self.path()), self.added])

    def images(self) -> list[Image]:
        return [image for exchange in self.path() for image in exchange.context.added_images] + self.added_images


@dataclass(eq=False)
class Exchange:
    context: Context = field(repr=False)
    reply: Tokens
    temperature: float
    trains: bool = True
    reward: float = 0.0

    def __post_init__(self) -> None:
        self.token_ids = np.concatenate([self.context.added, np.array(self.reply.token_ids, np.int32)])
        self.end = self.context.length + len(self.reply.token_ids)


def to_segments(exchanges: list[Exchange]) -> tuple[list[Segment], list[Turn]]:
    """A segment for each branch, up to its last reply that trains. Parents must come before their children.

    A reply that several branches share trains in the first, and is context in the others.
    """
    trained = [exchange for exchange in exchanges if exchange.trains]
    continued: set[Exchange | None] = set()
    for exchange in reversed(exchanges):
        if exchange.trains or exchange in continued:
            continued.add(exchange.context.parent)

    segments: list[Segment] = []
    turns: dict[Exchange, Turn] = {}
    for last in (exchange for exchange in trained if exchange not in continued):
        path = [*last.context.path(), last]
        routes = [exchange.reply.experts for exchange in path if exchange.reply.experts is not None]
        segment = Segment(
            token_ids=np.concatenate([exchange.token_ids for exchange in path]),
            loss_mask=np.zeros(last.end, bool),
            logprobs=np.zeros(last.end, np.float32),
            versions=np.full(last.end, NO_VERSION, np.int32),
            temperatures=np.zeros(last.end, np.float32),
            experts=np.concatenate(routes) if routes else None,
            images=last.context.images(),
        )
        for exchange in path:
            reply, span = exchange.reply, slice(exchange.context.length, exchange.end)
            segment.versions[span] = reply.versions
            if exchange.trains and exchange not in turns:
                assert reply.finish is not None
                segment.loss_mask[span] = True
                segment.logprobs[span] = reply.logprobs
                segment.temperatures[span] = exchange.temperature
                place = len(segments), span.start, span.stop
                turns[exchange] = Turn(*place, reply.finish, reply.checksum, exchange.reward)
        segments.append(segment)
    return segments, [turns[exchange] for exchange in trained]


def check_token_identity(groups: list[Group]) -> None:
    """Each reply must follow exactly the ids that its engine had, by that engine's own checksum."""
    for episode in (episode for group in groups for episode in group.episodes):
        for turn in episode.turns:
            if checksum(episode.segments[turn.segment].token_ids[: turn.end]) != turn.checksum:
                raise InstarError(f"the episode {episode.episode_id} holds other token ids than its engine saw")
