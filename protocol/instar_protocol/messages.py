"""Every type that travels on the bus or is stored in a run's trajectory file."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

FORMAT = 1
NO_VERSION = -1  # the version of a token that no policy sampled

Role = Literal["agent-pool", "router", "engine", "trainer", "broadcaster"]
Purpose = Literal["train", "eval"]
Finish = Literal["stop_token", "stop_string", "length"]
Staging = Literal["auto", "host", "none"]
StopReason = Literal["done", "truncated", "max_turns", "max_length"]
FailReason = Literal["agent_error", "engine_error", "timeout", "bad_reward", "prompt_too_long", "worker_lost"]
Count = Annotated[int, Meta(ge=0)]
Int32 = Annotated[int, Meta(ge=0, lt=2**31)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{0,64}\Z")]  # safe as part of a subject
Positive = Annotated[int, Meta(ge=1)]


class Message(Struct, tag_field="type", tag=True, kw_only=True):
    format: int = FORMAT


def _check_vectors(**arrays: tuple[np.ndarray, str]) -> None:
    for name, (array, dtype) in arrays.items():
        if array.ndim != 1 or array.dtype != dtype:
            raise ValueError(f"{name} must be a vector of {dtype}")
    if len({len(array) for array, _ in arrays.values()}) > 1:
        raise ValueError(f"{', '.join(arrays)} must be equally long")


def _check_experts(experts: np.ndarray | None) -> None:
    if experts is not None and (experts.ndim != 3 or experts.dtype.kind != "u"):
        raise ValueError("experts must be unsigned integers of shape [tokens, layers, top-k]")


# Envelopes


class Reference(Message):
    """Stands in for a message above the server's payload limit, which lies in an object store."""

    bucket: str
    name: Annotated[Name, Meta(min_length=1)]


class Done(Message):
    """The answer to a request that has no result."""


class Failure(Message):
    """The answer to a request that failed."""

    error: str


# Presence


class EngineState(Struct):
    version: int | None  # None until a push completes, and again after one breaks off
    gpus: list[str | None]  # for each rank that receives shards, its GPU's UUID
    keeps_kv: bool = False  # whether running requests go on with the old weights' keys and values
    has_experts: bool = False  # whether it can tell which experts each token went to
    frozen: bool = False  # whether it serves the frozen model, which takes no pushes
    vocabulary: str = ""  # a digest of its tokenizer's
    base: int | None = None  # the version to which it could apply a delta
    max_length: int | None = None  # of a request's context and reply together
    takes_images: bool = False


class Heartbeat(Message):
    role: Role
    id: Name
    host: str
    pid: int
    started: float  # tells a restarted service from the one that had its id before
    metrics_url: str
    state: Literal["starting", "up", "draining"]
    engine: EngineState | None = None


# Generation


class Sampling(Struct):
    """All that shapes a sampled token's distribution, and all that ends a reply."""

    max_tokens: Positive
    temperature: Annotated[float, Meta(ge=0)] = 1.0  # 0 takes the likeliest token
    stop: list[str] = []
    stop_token_ids: list[int] = []


class Image(Struct):
    """A picture, and the tokens that the model's processor writes in its place."""

    data: bytes  # of an image file
    start: Count
    end: Count


class Generate(Message):
    request_id: str
    token_ids: np.ndarray
    sampling: Sampling
    seed: Count = 0
    sampled: Count = 0  # how many of the last token_ids an earlier attempt at this request sampled
    min_version: int = 0
    affinity: str = ""  # requests with the same key share a prefix, so they should share an engine
    reply_to: Name = ""  # id of the service that gets the Tokens
    urgent: bool = False  # goes ahead of the others, since the trainer waits for it
    images: list[Image] = []
    experts_from: Count | None = None  # asks for the experts of each input from this position on
    frozen: bool = False  # asks the frozen model, not the policy
    forced: list[int] = []  # the reply, if it is given and only its log-probs are wanted
    streams: bool = False  # someone reads along, so tokens should come back often

    def __post_init__(self) -> None:
        _check_vectors(token_ids=(self.token_ids, "int32"))


class Tokens(Message):
    """The next sampled tokens of a request. The last chunk has `finish` or `error`."""

    request_id: str
    offset: Count  # tokens of this reply before this chunk
    token_ids: list[Int32] = []
    logprobs: list[float] = []
    versions: list[Int32] = []
    finish: Finish | None = None
    error: str | None = None
    checksum: int | None = None  # in the last chunk: of all ids, as the engine had them
    experts: np.ndarray | None = None  # of the next inputs; they may lag behind, until the last chunk

    def __post_init__(self) -> None:
        _check_experts(self.experts)
        if not len(self.token_ids) == len(self.logprobs) == len(self.versions):
            raise ValueError("token_ids, logprobs and versions must be equally long")

    def extend(self, later: "Tokens") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.versions += later.versions
        self.finish, self.checksum = later.finish, later.checksum
        if later.experts is not None:
            self.experts = later.experts if self.experts is None else np.concatenate([self.experts, later.experts])


class Working(Message):
    """A server's open requests from one asker, which can so tell a long wait from a lost message."""

    request_ids: list[str]


class Cancel(Message):
    request_id: str


# Trajectories


class Prompt(Struct):
    content: str | list[dict[str, Any]]  # text, or chat messages
    label: Any = None
    tools: list[dict[str, Any]] | None = None
    row: dict[str, Any] = {}
    source: str = ""  # its name in a mix, which can choose the agent


class Task(Message):
    """One prompt to roll out `samples` times."""

    task_id: Name
    purpose: Purpose
    prompt: Prompt
    samples: Annotated[int, Meta(ge=1, le=2**16)]
    sampling: Sampling
    max_length: Positive
    seed: Count
    min_version: int
    wants_experts: bool = False
    eval_step: int | None = None  # the step after which an evaluation scores the weights


class Segment(Struct):
    """Tokens that the model saw as one sequence. Where loss_mask is set, the policy sampled them."""

    token_ids: np.ndarray
    loss_mask: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    temperatures: np.ndarray
    experts: np.ndarray | None = None  # for each token but the last, which is never an input
    images: list[Image] = []

    def __post_init__(self) -> None:
        _check_experts(self.experts)
        if self.experts is not None and len(self.experts) != len(self.token_ids) - 1:
            raise ValueError("experts must have a row for each token but the last")
        _check_vectors(
            token_ids=(self.token_ids, "int32"),
            loss_mask=(self.loss_mask, "bool"),
            logprobs=(self.logprobs, "float32"),
            versions=(self.versions, "int32"),
            temperatures=(self.temperatures, "float32"),
        )
        if self.loss_mask[:1].any():
            raise ValueError("a segment must start with context, not with a sampled token")


class Turn(Struct):
    """One reply: tokens start to end of a segment."""

    segment: Count
    start: Count
    end: Count
    finish: Finish
    checksum: int | None  # the engine's, of the segment's ids up to `end`
    reward: float = 0.0


class Episode(Struct):
    episode_id: str
    reward: float
    score: float
    stop_reason: StopReason
    segments: list[Segment]
    turns: list[Turn]
    info: dict[str, Any] = {}

    def __post_init__(self) -> None:
        lengths = dict(enumerate(len(segment.token_ids) for segment in self.segments))
        if not all(turn.start < turn.end <= lengths.get(turn.segment, 0) for turn in self.turns):
            raise ValueError("each turn must lie within a segment")


class FailedEpisode(Struct):
    """A type of its own, with no reward, so that it cannot slip into a baseline as a zero."""

    episode_id: str
    reason: FailReason
    error: str


class Group(Message):
    """The result of a task."""

    task_id: Name
    purpose: Purpose
    prompt: Prompt
    episodes: list[Episode]
    failed: list[FailedEpisode] = []
    eval_step: int | None = None


class StepEvent(Message):
    step: int
    version: int
    trained: list[str]  # task ids
    dropped: dict[str, str]  # task id to reason
    metrics: dict[str, int | float | None]
    trained_version: int = 0  # of the weights that the step began with


# Weights


class TensorSpec(Struct):
    name: str
    dtype: str
    shape: list[Count]


class VersionReady(Message):
    """The trainer's request to push. The answer is a PushPlan."""

    version: Count
    tensors: list[TensorSpec]
    store_host: str  # where the trainer's torch.distributed store listens
    store_port: int
    gpu: str | None
    timeout: float  # for the group to form, and for each bucket
    base: int | None = None  # the version from which the trainer could send a delta

    @property
    def load_seconds(self) -> float:
        """For an engine's whole load: two timeouts, and another for each four billion weights."""
        return self.timeout * (2 + sum(math.prod(tensor.shape) for tensor in self.tensors) / 2**32)


class PushPlan(Message):
    push_id: str
    offer: VersionReady
    group_id: str  # unchanged for as long as the same process group can be used
    backend: Literal["nccl", "gloo"]
    world_size: int  # the trainer is rank 0
    first_ranks: dict[str, int]  # engine id to the first of its consecutive ranks
    delta: bool = False  # whether only the changes since the offer's base are sent


class PrepareWeights(Message):
    """Asks an engine whether it can take these tensors. It changes nothing."""

    tensors: list[TensorSpec]


class LoadWeights(Message):
    """Has an engine receive the shards and swap them in. It answers when it serves them."""

    plan: PushPlan


class PolicyEvent(Message):
    """The outcome of a push."""

    push_id: str
    version: int
    loaded: list[str]  # engine ids
    failed: dict[str, str]  # engine id to error
    seconds: float
