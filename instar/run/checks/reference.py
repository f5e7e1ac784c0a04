"""The check at a run's start that engine and trainer compute the model, and not merely the same thing as each other.

The reference is Transformers' plain forward pass, with eager attention, on one sequence at a time.
"""

import io
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import PIL.Image
import torch
from msgspec.structs import replace

from instar.batch import Batch
from instar.policy.plain import PlainModel
from instar.policy.policy import Policy
from instar.run.checks import consistency
from instar.run.commands import Coordinator, RankState
from instar.tokens.conversation import Conversation
from instar.weights.shards import Piece, plan_buckets
from instar_protocol.errors import InstarError
from instar_protocol.messages import EngineState, Generate, Sampling, TensorSpec

log = logging.getLogger("instar.run")

# On a GPU, the longest context is enough for the trainer's block-sparse kernel.
_CONTEXT_LENGTHS = {"cpu": (12, 45, 130), "cuda": (12, 45, 1100)}
# Eager attention takes memory by the square of the length, so wider windows go unchecked.
_WIDEST_WINDOW = {"cpu": 1024, "cuda": 4096}
_TOKENS_PAST_WINDOW = 2
_UNLIMITED = 2**31
_WORDS = "the a river stone walked under green seven and then she saw small house near old road with open door"
_IMAGE_SHAPE = (96, 128, 3)  # height, width, colours


@dataclass(frozen=True)
class Gaps:
    """Mean log-prob gaps to the plain forward pass, over one sequence's sampled tokens."""

    sequence: str  # a description, for an error message
    engine: float
    trainer: float


def reference_requests(policy: Policy, engine: EngineState, version: int, experts: bool) -> list[Generate]:
    """Returns requests whose contexts have mixed lengths and share their starts. A vision model also gets an image."""
    config = policy.model.config.get_text_config()
    # Past its last position, a model with learned positions has no embedding.
    positions = getattr(config, "max_position_embeddings", None) or _UNLIMITED
    max_length = min(engine.max_length or _UNLIMITED, positions)
    reply_tokens = min(consistency.MIN_TOKENS, max_length - 1)
    lengths = sorted({min(length, max_length - reply_tokens) for length in _context_lengths(policy)})

    # Words in no order, since a text that repeats itself would make every next token certain.
    text = " ".join(random.Random(0).choices(_WORDS.split(), k=max(lengths)))
    token_ids = np.array(policy.tokenizer.encode(text), np.int32)
    sampling = Sampling(reply_tokens, consistency.PROBE_TEMPERATURE)
    blank = consistency.probe_requests([], version, sampling, experts)[0]
    requests = [replace(blank, token_ids=token_ids[:length], seed=length) for length in lengths]

    if engine.takes_images and policy.chat.image_token and policy.chat.has_template:
        try:
            with_image = _with_an_image(policy, blank)
        except InstarError as error:  # a vision model that trains on text may have a template for text alone
            log.info("the check against Transformers has no image, since %s", error)
            return requests
        if len(with_image.token_ids) + reply_tokens <= min(max_length, _WIDEST_WINDOW[policy.device.type]):
            requests.append(with_image)
    return requests


def check_against_plain_model(coordinator: Coordinator, probe: Batch, tolerance: float) -> float:
    """Returns the largest gap over one engine's probe, or raises InstarError with the side that is wrong."""
    engine_id = probe.groups[0].task_id
    all_gaps = _gaps_to_plain_model(coordinator, probe)
    for gaps in all_gaps:
        sides = {engine_id: gaps.engine, "the trainer": gaps.trainer}
        wrong = [f"{side} by {gap:.2g}" for side, gap in sides.items() if not gap <= tolerance]  # NaN is wrong too
        if wrong:
            raise InstarError(
                f"this is not the model that Transformers computes. On a sequence of {gaps.sequence}, log-probs "
                f"differ from its plain forward: those of {' and those of '.join(wrong)} on average, and "
                f"{tolerance:g} is allowed. Try another engine.backend or train.loader. "
                "train.reference_check=false skips this check."
            )
    return max(max(gaps.engine, gaps.trainer) for gaps in all_gaps)


def _context_lengths(policy: Policy) -> set[int]:
    """Returns the usual lengths, and a length just past each of the model's attention windows."""
    config = policy.model.config.get_text_config()
    lengths = set(_CONTEXT_LENGTHS[policy.device.type])
    for name in ("sliding_window", "attention_chunk_size"):
        window = getattr(config, name, None)
        if window and window <= _WIDEST_WINDOW[policy.device.type]:
            lengths.add(window + _TOKENS_PAST_WINDOW)
    return lengths


def _with_an_image(policy: Policy, request: Generate) -> Generate:
    """Returns the request with a chat about a random image as its context."""
    pixels = np.random.default_rng(0).integers(256, size=_IMAGE_SHAPE, dtype=np.uint8)
    png = io.BytesIO()
    PIL.Image.fromarray(pixels).save(png, "PNG")
    content = [{"type": "image", "image": png.getvalue()}, {"type": "text", "text": "Tell a story about this."}]
    conversation = Conversation(policy.chat, [{"role": "user", "content": content}], None)
    conversation.start()
    context = conversation.context

    # The reply must stop at an image placeholder, since no model takes one without its image.
    placeholder = policy.tokenizer.convert_tokens_to_ids(policy.chat.image_token)
    sampling = replace(request.sampling, stop_token_ids=[placeholder])
    return replace(request, token_ids=context.token_ids(), images=context.images(), sampling=sampling)


def _gaps_to_plain_model(coordinator: Coordinator, probe: Batch) -> list[Gaps]:
    """Returns each sequence's gaps. The trainer scores the sequences together, and the plain model one by one."""
    policy = coordinator.local.policy
    segments = [segment for _, segment in probe.segments()]

    def fetch_weights(specs: list[TensorSpec]) -> Iterator[tuple[Piece, torch.Tensor]]:
        for pieces in plan_buckets(specs):
            bucket = coordinator.on_all_ranks(RankState.gather_bucket, pieces)
            for piece in pieces:
                yield piece, piece.view(bucket)

    tensors = policy.backbone.weights.specs(policy.dtype)
    plain_model = PlainModel(policy.backbone.architecture, tensors, fetch_weights, policy.dtype, policy.device)
    plain_logprobs = plain_model.logprobs(segments, policy.processor)
    lengths = [len(logprobs) for logprobs in plain_logprobs]
    trainer_logprobs = coordinator.on_all_ranks(_score, probe).split(lengths)

    all_gaps = []
    for segment, plain, trainer in zip(segments, plain_logprobs, trainer_logprobs, strict=True):
        engine = torch.from_numpy(segment.logprobs[segment.loss_mask])
        description = f"{len(segment.token_ids)} tokens{' with an image' if segment.images else ''}"
        all_gaps.append(Gaps(description, engine=_mean_gap(engine, plain), trainer=_mean_gap(trainer, plain)))
    return all_gaps


def _mean_gap(logprobs: torch.Tensor, expected: torch.Tensor) -> float:
    return float((logprobs - expected).abs().mean())


def _score(local: RankState, probe: Batch) -> torch.Tensor:
    return local.policy.score(probe).logprobs.cpu()
