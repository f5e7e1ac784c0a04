"""The check at a run's start that engine and trainer compute the model, and not merely the same thing as each other."""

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
from instar.run import consistency
from instar.run.crew import Crew
from instar.tokens.conversation import Conversation
from instar.weights.shards import Piece, plan_buckets
from instar_protocol.errors import InstarError
from instar_protocol.messages import EngineState, Generate, TensorSpec

log = logging.getLogger("instar.run")

# On a GPU, the last is enough for the trainer's block-sparse kernel.
_CONTEXT_LENGTHS = {"cpu": (12, 45, 130), "cuda": (12, 45, 1100)}
# Eager attention takes memory by the square of the length, so wider windows go unchecked.
_WIDEST_WINDOW = {"cpu": 1024, "cuda": 4096}
_UNLIMITED = 2**31
_WORDS = "the a river stone walked under green seven and then she saw small house near old road with open door"


@dataclass(frozen=True)
class Gaps:
    """Mean log-prob gaps to the plain forward, over one sequence's sampled tokens."""

    sequence: str  # in words
    engine: float
    trainer: float


def reference_requests(policy: Policy, engine: EngineState, version: int, experts: bool) -> list[Generate]:
    """Contexts of mixed lengths that share their starts, one just past each attention window, and one with an image."""
    config = policy.model.config.get_text_config()
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    kind = policy.device.type
    lengths = {*_CONTEXT_LENGTHS[kind], *(2 + w for w in windows if w and w <= _WIDEST_WINDOW[kind])}
    # Past that, a model with learned positions has no embedding.
    max_length = min(engine.max_length or _UNLIMITED, getattr(config, "max_position_embeddings", None) or _UNLIMITED)
    sampled = min(consistency.MIN_TOKENS, max_length - 1)
    lengths = {min(length, max_length - sampled) for length in lengths}

    # Words in no order, since a text that repeats itself would make every next token certain.
    text = " ".join(random.Random(0).choices(_WORDS.split(), k=max(lengths)))
    token_ids = np.array(policy.tokenizer.encode(text), np.int32)
    blank = consistency.probe_requests([], version, sampled, experts)[0]
    requests = [replace(blank, token_ids=token_ids[:length], seed=length) for length in sorted(lengths)]
    if engine.takes_images and policy.chat.image_token and policy.chat.has_template:
        try:
            pictured = _with_an_image(policy, blank)
        except InstarError as error:  # a vision model that trains on text may have a template for text alone
            log.info("the check against Transformers has no image, since %s", error)
            return requests
        if len(pictured.token_ids) + sampled <= min(max_length, _WIDEST_WINDOW[kind]):
            requests.append(pictured)
    return requests


def _with_an_image(policy: Policy, request: Generate) -> Generate:
    pixels = np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    content = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": "Tell a story about this."}]
    conversation = Conversation(policy.chat, [{"role": "user", "content": content}], None)
    conversation.start()
    placeholder = policy.tokenizer.convert_tokens_to_ids(policy.chat.image_token)
    sampling = replace(request.sampling, stop_token_ids=[placeholder])  # no model takes one without its image
    context = conversation.context
    return replace(request, token_ids=context.token_ids(), images=context.images(), sampling=sampling)


def gaps_to_plain_model(crew: Crew, probe: Batch) -> list[Gaps]:
    """For rank 0, inside `lead`. The trainer scores the probe's sequences together, and the plain model apart."""
    policy = crew.policy
    segments = [segment for _, segment in probe.segments()]

    def fetch(specs: list[TensorSpec]) -> Iterator[tuple[Piece, torch.Tensor]]:
        for pieces in plan_buckets(specs):
            bucket = crew.together(consistency.gather_bucket, pieces)
            yield from ((piece, piece.view(bucket)) for piece in pieces)

    tensors = policy.backbone.weights.specs(policy.dtype)
    model = PlainModel(policy.backbone.architecture, tensors, fetch, policy.dtype, policy.device)
    plain = model.logprobs(segments, policy.processor)
    trainers = crew.together(_score, probe).split([len(logprobs) for logprobs in plain])
    return [
        Gaps(
            sequence=f"{len(segment.token_ids)} tokens{' with an image' if segment.images else ''}",
            engine=float((torch.from_numpy(segment.logprobs[segment.loss_mask]) - expected).abs().mean()),
            trainer=float((trainer - expected).abs().mean()),
        )
        for segment, expected, trainer in zip(segments, plain, trainers, strict=True)
    ]


def check_against_plain_model(crew: Crew, probe: Batch, tolerance: float) -> float:
    """Returns the largest gap, or raises with the side that is wrong."""
    found = gaps_to_plain_model(crew, probe)
    for gaps in found:
        sides = {probe.groups[0].task_id: gaps.engine, "the trainer": gaps.trainer}
        if wrong := [f"{side} by {gap:.2g}" for side, gap in sides.items() if not gap <= tolerance]:
            raise InstarError(
                f"this is not the model that Transformers computes. On a sequence of {gaps.sequence}, log-probs "
                f"differ from its plain forward: those of {' and those of '.join(wrong)} on average, and "
                f"{tolerance:g} is allowed. Try another engine.backend or train.loader. "
                "train.reference_check=false skips this check."
            )
    return max(max(gaps.engine, gaps.trainer) for gaps in found)


def _score(crew: Crew, probe: Batch) -> torch.Tensor:
    return crew.policy.score(probe).logprobs.cpu()
