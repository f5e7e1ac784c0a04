"""Rebuilds what shaped each trained token's distribution, from the replies that a segment records."""

import dataclasses

from instar.policy.sequences import TrainingSequence
from instar.sampling.draws import Draw, ReplyState
from instar.sampling.grammar import Grammars


def trained_draws(sequences: list[TrainingSequence], grammars: Grammars) -> list[Draw | None] | None:
    """Returns a draw for each trained token, with None for one of a plain reply. Returns None if all are plain."""
    if not any(sequence.segment.shaped for sequence in sequences):
        return None
    masks: dict[bytes | None, bytes | None] = {}  # free text has the same mask at each token, so keep one copy
    draws: list[Draw | None] = []
    for sequence in sequences:
        segment = sequence.segment
        by_position: dict[int, Draw | None] = dict.fromkeys(sequence.trained.tolist())
        for reply in segment.shaped:
            state = ReplyState(reply.sampling, segment.token_ids[: reply.start], grammars, reply.supports)
            for position in range(reply.start, min(reply.end, sequence.length + 1)):
                if position in by_position:
                    draw = state.next_draw()
                    allowed = masks.setdefault(draw.allowed, draw.allowed)
                    by_position[position] = dataclasses.replace(draw, allowed=allowed)
                state.add(int(segment.token_ids[position]))
        draws += by_position.values()
    return draws
