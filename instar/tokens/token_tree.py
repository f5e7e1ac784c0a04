"""The token tree: the ids of one episode, exactly as the engine saw and sampled them.

Each node is an `Exchange`: some new context, and the reply that the model sampled after it. A request to the engine
is a path from a root, plus new context. An agent that goes on twice from one reply makes a branch, and one that
rewrites its history makes a new root. For training, each branch becomes a `Segment`.
"""

import zlib
from dataclasses import dataclass, field

import numpy as np

from instar_protocol.errors import InstarError
from instar_protocol.messages import NO_VERSION, Group, Image, Sampling, Segment, ShapedReply, Tokens, Turn

_LITTLE_ENDIAN_INT32 = "<i4"


def checksum(ids: np.ndarray | list[int], earlier: int = 0) -> int:
    """Returns the CRC-32 of token ids. `earlier` is the checksum of the ids before them."""
    return zlib.crc32(np.ascontiguousarray(ids, _LITTLE_ENDIAN_INT32).data, earlier)


class Context:
    """What an engine is asked to continue: an earlier exchange, if any, and the ids that follow its reply.

    Attributes:
        added: The ids after the parent's reply, of shape [new tokens].
        parent: The exchange that this context goes on from, or None at a root.
        added_images: The images among `added`. Their positions count from the root.
        length: The number of tokens from the root to the end of `added`.
        routed: The number of leading tokens whose experts the earlier replies have recorded.
    """

    def __init__(self, added: list[int], parent: "Exchange | None" = None, images: list[Image] | None = None) -> None:
        self.added = np.array(added, np.int32)
        self.parent = parent
        self.added_images = images or []
        self.length: int = len(added)
        self.routed: int = 0
        if parent:
            self.length += parent.end
            # A reply's last token has not been an input yet. A reply from before a fork has recorded no experts.
            self.routed = parent.context.routed if parent.reply.experts is None else parent.end - 1

    def path(self) -> list["Exchange"]:
        """Returns the exchanges before this context, oldest first."""
        path = []
        exchange = self.parent
        while exchange:
            path.append(exchange)
            exchange = exchange.context.parent
        path.reverse()
        return path

    def token_ids(self) -> np.ndarray:
        """Returns all ids from the root, of shape [length]."""
        earlier = [exchange.token_ids for exchange in self.path()]
        return np.concatenate([*earlier, self.added])

    def images(self) -> list[Image]:
        """Returns all images from the root, in order."""
        images = []
        for exchange in self.path():
            images += exchange.context.added_images
        return images + self.added_images


@dataclass(eq=False)
class Exchange:
    """A node of the token tree: a context, and the reply that was sampled after it.

    Attributes:
        context: What the engine was asked to continue.
        reply: The sampled ids, with their log-probs and policy versions.
        sampling: The settings that the engine had for the reply.
        trains: Whether the reply gets a loss. If not, it is at most context for later replies.
        reward: This turn's reward.
        tool_calls: How many tool calls were parsed from the reply.
        token_ids: This node's own ids: those that the context added, and then the reply's.
        end: The number of tokens from the root to the end of the reply.
    """

    context: Context = field(repr=False)
    reply: Tokens
    sampling: Sampling
    trains: bool = True
    reward: float = 0.0
    tool_calls: int = 0

    def __post_init__(self) -> None:
        self.token_ids = np.concatenate([self.context.added, np.array(self.reply.token_ids, np.int32)])
        self.end = self.context.length + len(self.reply.token_ids)

    @property
    def reply_span(self) -> slice:
        """The reply's positions, counted from the root."""
        return slice(self.context.length, self.end)


def to_segments(exchanges: list[Exchange]) -> tuple[list[Segment], list[Turn]]:
    """Returns a segment for each branch of the tree, and a turn for each reply that trains, in the order given.

    A segment ends with its branch's last reply that trains. A reply that several branches share trains in the
    first, and is context in the others. In `exchanges`, parents must come before their children.
    """
    segments: list[Segment] = []
    turns: dict[Exchange, Turn] = {}
    for index, last in enumerate(_branch_ends(exchanges)):
        path = [*last.context.path(), last]
        segment = _masked_segment(path)
        for exchange in path:
            if exchange.trains and exchange not in turns:
                _unmask(segment, exchange)
                turns[exchange] = _turn(exchange, index)
        segments.append(segment)
    return segments, [turns[exchange] for exchange in exchanges if exchange.trains]


def check_token_identity(groups: list[Group]) -> None:
    """Checks the ids up to the end of each turn against the checksum of the engine that sampled that turn."""
    for group in groups:
        for episode in group.episodes:
            checked: dict[int, tuple[int, int]] = {}  # by segment: up to where, and with which checksum
            for turn in sorted(episode.turns, key=lambda turn: turn.end):
                start, earlier = checked.get(turn.segment, (0, 0))
                found = checksum(episode.segments[turn.segment].token_ids[start : turn.end], earlier)
                checked[turn.segment] = (turn.end, found)
                if found != turn.checksum:
                    raise InstarError(f"the episode {episode.episode_id} holds other token ids than its engine saw")


def _branch_ends(exchanges: list[Exchange]) -> list[Exchange]:
    """Returns the exchanges that train and have no descendant that trains."""
    has_trained_descendant: set[Exchange | None] = set()
    for exchange in reversed(exchanges):  # children first
        if exchange.trains or exchange in has_trained_descendant:
            has_trained_descendant.add(exchange.context.parent)
    return [exchange for exchange in exchanges if exchange.trains and exchange not in has_trained_descendant]


def _masked_segment(path: list[Exchange]) -> Segment:
    """Returns a path's tokens as a segment in which nothing trains yet."""
    last = path[-1]
    experts = [exchange.reply.experts for exchange in path if exchange.reply.experts is not None]
    segment = Segment(
        token_ids=np.concatenate([exchange.token_ids for exchange in path]),
        loss_mask=np.zeros(last.end, bool),
        logprobs=np.zeros(last.end, np.float32),
        versions=np.full(last.end, NO_VERSION, np.int32),
        temperatures=np.zeros(last.end, np.float32),
        experts=np.concatenate(experts) if experts else None,
        images=last.context.images(),
    )
    for exchange in path:  # a sampled token has its version even where it is only context
        segment.versions[exchange.reply_span] = exchange.reply.versions
    return segment


def _unmask(segment: Segment, exchange: Exchange) -> None:
    """Makes the exchange's reply train in the segment."""
    span = exchange.reply_span
    segment.loss_mask[span] = True
    segment.logprobs[span] = exchange.reply.logprobs
    segment.temperatures[span] = exchange.sampling.temperature
    if exchange.sampling.shapes:
        segment.shaped.append(ShapedReply(span.start, span.stop, exchange.sampling, exchange.reply.supports))


def _turn(exchange: Exchange, segment_index: int) -> Turn:
    assert exchange.reply.finish is not None
    return Turn(
        segment=segment_index,
        start=exchange.context.length,
        end=exchange.end,
        finish=exchange.reply.finish,
        checksum=exchange.reply.checksum,
        reward=exchange.reward,
        tool_calls=exchange.tool_calls,
    )
