"""`run.teacher_logprobs`: has the frozen engines score a batch's tokens."""

import msgspec
import numpy as np
import torch

from instar.batch import Batch
from instar.run.actor import TrainerActor
from instar.run.publish import Publisher
from instar_protocol.messages import Generate, Sampling, Segment, Turn


def teacher_logprobs(actor: TrainerActor, publisher: Publisher, batch: Batch) -> torch.Tensor:
    """Returns the frozen model's log-prob for each of `batch.tokens()`: [tokens].

    It is at temperature 1, and otherwise under the token's own bias, penalties, grammar and support.
    """
    publisher.require_weights()
    logprobs = {id(segment): np.zeros(len(segment.token_ids), np.float32) for _, segment in batch.segments()}

    requests = []  # one for each turn
    destinations = []  # for each request, a view of its turn's place in `logprobs`
    for group in batch.groups:
        for episode in group.episodes:
            for turn in episode.turns:
                segment = episode.segments[turn.segment]
                requests.append(_scoring_request(segment, turn, affinity=group.task_id))
                destinations.append(logprobs[id(segment)][turn.start : turn.end])

    replies = actor.call(actor.ask_teacher(requests, publisher.vocabulary))
    for destination, reply in zip(destinations, replies, strict=True):
        destination[:] = reply.logprobs
    trainable = [logprobs[id(segment)][batch.trainable(segment)] for _, segment in batch.segments()]
    return torch.from_numpy(np.concatenate(trainable))


def _scoring_request(segment: Segment, turn: Turn, affinity: str) -> Generate:
    """Asks the frozen model for the log-probs of the turn's own tokens, after all that came before them."""
    sampling = Sampling(turn.end - turn.start)
    supports = []
    for reply in segment.shaped:
        if reply.start == turn.start and reply.sampling.temperature:  # a greedy reply does not train
            plain = {"max_tokens": sampling.max_tokens, "temperature": 1.0, "stop": [], "top_logprobs": 0}
            sampling = msgspec.structs.replace(reply.sampling, **plain)
            supports = reply.supports
    return Generate(
        "score",
        segment.token_ids[: turn.start],
        sampling,
        affinity=affinity,
        images=[image for image in segment.images if image.end <= turn.start],
        frozen=True,
        forced=segment.token_ids[turn.start : turn.end].tolist(),
        forced_supports=supports,
    )
