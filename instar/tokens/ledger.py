"""The ids of one episode, exactly as the engine saw and sampled them."""

import zlib

import numpy as np

from instar_protocol.messages import NO_VERSION, Segment, Tokens, Turn


def checksum(ids: np.ndarray | list[int], earlier: int = 0) -> int:
    """CRC-32 of token ids, continuing that of the ids before them."""
    return zlib.crc32(np.asarray(ids, "<i4").tobytes(), earlier)


class Ledger:
    """Only ever appends. Context that does not continue the open segment starts a new one."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._segments: list[list[int]] = []
        self._replies: list[tuple[Tokens, float]] = []  # with its temperature, one for each turn

    @property
    def context(self) -> list[int]:
        """What the model sees next."""
        return self._segments[-1]

    @property
    def routed(self) -> int:
        """How many of the context's tokens have been inputs already, so that their experts are known."""
        last = self.turns[-1] if self.turns else None
        return last.end - 1 if last and last.segment == len(self._segments) - 1 else 0

    def open_segment(self, ids: list[int]) -> None:
        self._segments.append(list(ids))

    def add_context(self, ids: list[int]) -> None:
        self.context.extend(ids)

    def add_reply(self, reply: Tokens, temperature: float) -> Turn:
        assert reply.finish is not None
        start = len(self.context)
        self.context.extend(reply.token_ids)
        self.turns.append(
            Turn(len(self._segments) - 1, start, len(self.context), reply.finish, reply.checksum)
        )
        self._replies.append((reply, temperature))
        return self.turns[-1]

    def segments(self) -> list[Segment]:
        """Each segment up to its last reply. Context that the model never answered teaches nothing."""
        lengths = {turn.segment: turn.end for turn in self.turns}
        segments = [
            Segment(
                token_ids=np.array(self._segments[index][:length], np.int32),
                loss_mask=np.zeros(length, bool),
                logprobs=np.zeros(length, np.float32),
                versions=np.full(length, NO_VERSION, np.int32),
                temperatures=np.zeros(length, np.float32),
            )
            for index, length in lengths.items()
        ]
        routes: dict[int, list[np.ndarray]] = {}
        for turn, (reply, temperature) in zip(self.turns, self._replies, strict=True):
            segment, span = segments[turn.segment], slice(turn.start, turn.end)
            segment.loss_mask[span] = True
            segment.logprobs[span] = reply.logprobs
            segment.versions[span] = reply.versions
            segment.temperatures[span] = temperature
            if reply.experts is not None:
                routes.setdefault(turn.segment, []).append(reply.experts)
        for index, parts in routes.items():
            segments[index].experts = np.concatenate(parts)
        return segments
