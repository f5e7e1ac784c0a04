"""Every type that travels on the bus or is stored in a run's trajectory file.

The sections follow the data. The trainer sends a `Task`. A pool plays the task's episodes, with a `Generate` for each
reply of the model, and returns a `Group`. The trainer updates its weights, and offers them with `VersionReady`.
A subclass of `Message` can be sent by itself. A plain `Struct` appears only inside a message.

CONTRIBUTING.md says how to add a message. Its class's name is its `type` on the bus. Fields can be plain values,
`Struct`s and NumPy arrays. A `ValueError` from `__post_init__` marks a message as malformed.

To add a field, put it last and give it a default, so that stored messages can still be read. Never rename or remove
a released type or field, or change a field's type. tests/releases/test_format.py checks that.
"""

import math
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct, structs

from instar_protocol.errors import InstarError

FORMAT = 2  # readers refuse a message of a higher format
NO_VERSION = -1  # the version of a token that no policy sampled
MAX_SUPPORT = 512  # the most ids that top-k, top-p and min-p leave
SUPPORT_DTYPE = "<i4"  # of the ids in a support
MAX_TOP_LOGPROBS = 20
_SUPPORT_SIZES = frozenset(4 * ids for ids in range(1, MAX_SUPPORT + 1))  # in bytes
_WEIGHTS_PER_TIMEOUT = 2**32

Role = Literal["agent-pool", "router", "engine", "trainer", "broadcaster"]
Purpose = Literal["train", "eval"]
Finish = Literal["stop_token", "stop_string", "length"]  # why a reply ended
Staging = Literal["auto", "host", "none"]  # where an engine receives a push while it goes on sampling
StopReason = Literal["done", "truncated", "max_turns", "max_length"]  # why an episode ended
FailReason = Literal[
    "agent_error", "engine_error", "timeout", "bad_reward", "prompt_too_long", "worker_lost", "limit", "no_reward"
]

# These limits are checked when a message is decoded, not when it is made.
Count = Annotated[int, Meta(ge=0)]
Int32 = Annotated[int, Meta(ge=0, lt=2**31)]
Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{0,64}\Z")]  # safe as part of a subject
Positive = Annotated[int, Meta(ge=1)]


class Message(Struct, tag_field="type", tag=True, kw_only=True):
    """The base of all that can be sent by itself: a msgpack map of its fields, with the class's name under `type`.

    Attributes:
        format: The version of the encoding in which the message was written.
    """

    format: int = FORMAT


# What tasks and requests are made of


class Prompt(Struct):
    """One problem from the data set. Every episode of a group starts from the same prompt.

    Attributes:
        content: What the model is asked, as text or as a list of chat messages.
        label: The expected answer, or whatever else the agent needs to score a reply. The model is not shown it.
        tools: JSON schemas of the tools that the chat template offers to the model.
        row: The whole row of the data set, with all its columns.
        source: The name of the prompt's data set in a mix, which can choose the agent.
        fork: From `instar.fork`: the start of an episode's journal, which each episode replays and does not train on.
    """

    content: str | list[dict[str, Any]]
    label: Any = None
    tools: list[dict[str, Any]] | None = None
    row: dict[str, Any] = {}
    source: str = ""
    fork: list["JournalEntry"] = []


class Constraint(Struct):
    """What the answer in a reply must look like. One of the three is given.

    Attributes:
        json_schema: A JSON schema, as text.
        regex: A pattern for the whole answer.
        choices: The texts that the answer may be.
    """

    json_schema: str = ""
    regex: str = ""
    choices: list[str] = []


class Sampling(Struct):
    """All that shapes a sampled token's distribution, and all that ends a reply.

    `SamplingParams` explains the cuts, the bias and the penalties.

    Attributes:
        max_tokens: The most tokens in one reply.
        temperature: Divides the logits. 0 takes the likeliest token.
        stop: Strings that end the reply.
        stop_token_ids: Tokens that end the reply.
        constraint: Only in a task. A worker turns it into each reply's `grammar`, which depends on the prompt.
        grammar: The whole reply's grammar in llguidance's Lark, or "" for a free reply.
        top_logprobs: For how many of the likeliest tokens the engine reports log-probs at each position.
    """

    max_tokens: Positive
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    stop: list[str] = []
    stop_token_ids: list[int] = []
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Count = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    logit_bias: dict[Int32, float] = {}
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    constraint: Constraint | None = None
    grammar: str = ""
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    @property
    def cuts(self) -> bool:
        """Whether only the likeliest tokens can be drawn, so that each token has a recorded support."""
        return self.temperature > 0 and (self.top_p < 1 or self.top_k > 0 or self.min_p > 0)

    @property
    def shapes(self) -> bool:
        """Whether more than the temperature stands between the model's logits and the distribution."""
        penalises = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(self.cuts or self.grammar or self.logit_bias or penalises)


class Image(Struct):
    """A picture in a sequence of tokens.

    Attributes:
        data: The bytes of an image file.
        start: The position of the first token that the model's processor writes in the picture's place.
        end: The position after the last such token.
    """

    data: bytes
    start: Count
    end: Count


# Tasks and their results


class Task(Message):
    """Asks for a group of episodes of one prompt. The trainer sends it to any one pool, through the `tasks` queue.

    Attributes:
        task_id: Names the task, and the `Group` that answers it.
        purpose: Whether the episodes are for training or for an evaluation.
        prompt: What each episode starts from.
        samples: How many episodes to play.
        sampling: How replies are sampled, unless the agent changes it.
        max_length: The most tokens in a context and its reply together.
        seed: The seed from which that of each request is derived.
        min_version: The oldest version of the policy that may sample the replies.
        wants_experts: Whether to record the experts that each token was routed to, for routing replay.
        eval_step: For an evaluation, the step after which it scores the weights.
        revocable: Whether a pool asks the trainer with `HeldTasks`, before it starts the task and while it plays.
        journal: Names the task's journal on the bus, or "" for none. A resumed run's task has the same name again.
        earlier_versions: The first and last of each span of versions below `min_version` whose replies may be taken
            from that journal. A resume has rolled the others back.
    """

    task_id: Name
    purpose: Purpose
    prompt: Prompt
    samples: Annotated[int, Meta(ge=1, le=2**16)]
    sampling: Sampling
    max_length: Positive
    seed: Count
    min_version: int
    wants_experts: bool = False
    eval_step: int | None = None
    revocable: bool = False
    journal: Name = ""
    earlier_versions: list[tuple[int, int]] = []


class HeldTasks(Message):
    """Asks whether the trainer still waits for these tasks. A pool asks, and the answer is `VoidTasks`.

    Attributes:
        task_ids: Tasks that the pool has taken from the queue.
        pool: The pool's id.
    """

    task_ids: list[Name]
    pool: Name = ""


class VoidTasks(Message):
    """Has a pool cancel tasks. The trainer sends it as the answer to `HeldTasks`, and one-way when it leaves.

    Attributes:
        task_ids: Tasks for whose groups the trainer does not wait.
        elsewhere: Tasks that another pool plays, as after an outage of the bus. The asker keeps them, and waits.
    """

    task_ids: list[Name]
    elsewhere: list[Name] = []


class ShapedReply(Struct):
    """A reply whose settings shaped its distribution, with all that the trainer needs to score the same one.

    Attributes:
        start: The position of the reply's first token in its segment.
        end: The position after its last token.
        sampling: The settings that the engine had.
        supports: As in `Tokens`.
    """

    start: Count
    end: Count
    sampling: Sampling
    supports: list[bytes] = []

    def __post_init__(self) -> None:
        if len(self.supports) != (self.end - self.start if self.sampling.cuts else 0):
            raise ValueError("a reply must have a support for each token if its settings cut, and else none")
        if not _SUPPORT_SIZES.issuperset(map(len, self.supports)):
            raise ValueError(f"a support must have from 1 to {MAX_SUPPORT} ids of four bytes")


class Segment(Struct):
    """Tokens that the model saw as one sequence: context and replies, in order.

    An episode that only appends to its conversation has one segment. An episode that branches, or rewrites its
    history, has a segment for each branch. Entry i of each array describes token i.

    Attributes:
        token_ids: int32 [tokens]. The ids, exactly as the engine saw or sampled them.
        loss_mask: bool [tokens]. True for a sampled token that trains in this segment. A reply that several branches
            share trains in the first, and is context in the others.
        logprobs: float32 [tokens]. The log-prob with which the engine sampled the token. 0 outside the loss mask.
        versions: int32 [tokens]. The version of the policy that sampled the token, or `NO_VERSION` if none did.
        temperatures: float32 [tokens]. The temperature at which the token was sampled. 0 outside the loss mask.
        experts: Unsigned [tokens - 1, layers with experts, top-k], if the task asked for them. The experts that each
            token was routed to. The last token has no row, since it is never an input.
        images: The pictures among the tokens.
        shaped: Those of the replies that train here for which `Sampling.shapes` is true.
    """

    token_ids: np.ndarray
    loss_mask: np.ndarray
    logprobs: np.ndarray
    versions: np.ndarray
    temperatures: np.ndarray
    experts: np.ndarray | None = None
    images: list[Image] = []
    shaped: list[ShapedReply] = []

    def __post_init__(self) -> None:
        if not all(0 < reply.start < reply.end <= len(self.token_ids) for reply in self.shaped):
            raise ValueError("each shaped reply must lie within its segment")
        _check_experts(self.experts)
        if self.experts is not None and len(self.experts) != len(self.token_ids) - 1:
            raise ValueError("experts must have a row for each token but the last")
        _check_vector("token_ids", self.token_ids, "int32")
        _check_vector("loss_mask", self.loss_mask, "bool")
        _check_vector("logprobs", self.logprobs, "float32")
        _check_vector("versions", self.versions, "int32")
        _check_vector("temperatures", self.temperatures, "float32")
        for vector in (self.loss_mask, self.logprobs, self.versions, self.temperatures):
            if len(vector) != len(self.token_ids):
                raise ValueError("token_ids, loss_mask, logprobs, versions, temperatures must be equally long")
        if self.loss_mask[:1].any():
            raise ValueError("a segment must start with context, not with a sampled token")


class Turn(Struct):
    """One reply of the model: the tokens `episode.segments[segment].token_ids[start:end]`.

    Attributes:
        segment: The index of the segment in which the reply trains.
        start: The position of the reply's first token.
        end: The position after its last token. The reply includes the token or the string that stopped it.
        finish: Why the reply ended.
        checksum: The engine's CRC-32 of the segment's ids up to `end`. The trainer checks the ids against it.
        reward: What the agent gave for this turn. A `ChatAgent`'s whole reward is on its last turn.
        tool_calls: How many tool calls were parsed from the reply.
    """

    segment: Count
    start: Count
    end: Count
    finish: Finish
    checksum: int | None
    reward: float = 0.0
    tool_calls: Count = 0

    @property
    def finish_reason(self) -> Literal["stop", "length"]:
        """Why the reply ended, in OpenAI's words."""
        return "length" if self.finish == "length" else "stop"


class EpisodeSeconds(Struct):
    """Where an episode's time went. For an episode that went on from its journal, this covers the last attempt.

    Attributes:
        queue: Waiting for each reply's first token, which includes the reading of its context.
        sampling: From there to the reply's last token.
        agent: With no request open: the agent's own code, its tools, and the reward functions of single episodes.
    """

    queue: float
    sampling: float
    agent: float


class Episode(Struct, dict=True):
    """One finished rollout of a prompt, with all its turns. It reaches the trainer inside a `Group`.

    A rollout with several trained players has an `Episode` for each, with that player's own turns and reward.

    Attributes:
        episode_id: The task's id, a dash, and the episode's index in the task. A named player adds "/" and its name.
        reward: The sum of the turns' rewards, which is what the episode trains on.
        score: A second figure, which filters look at and which is not trained on. The reward, unless the agent gave it.
        stop_reason: Why the episode ended.
        segments: The episode's tokens.
        turns: The replies that train, in order of time.
        info: Whatever the agent put in `Result.info`.
        scored: False if a limit ended the episode before its agent gave a reward. `agent.limit_reward` then gave it.
        player: The player whose turns these are, or "" if the agent names none.
        reward_parts: What each reward function returned, unweighted. One that did not apply has no entry.
        untrained_rewards: The rewards of the players that do not train, such as a script or the frozen model.
        journal: All that the agent was given, for forks and regrading. It is empty if that was only the turns.
        seconds: Where the episode's time went, if that was measured.
    """

    episode_id: str
    reward: float
    score: float
    stop_reason: StopReason
    segments: list[Segment]
    turns: list[Turn]
    info: dict[str, Any] = {}
    scored: bool = True
    player: str = ""
    reward_parts: dict[str, float] = {}
    untrained_rewards: dict[str, float] = {}
    journal: list["JournalEntry"] = []
    seconds: EpisodeSeconds | None = None

    def __post_init__(self) -> None:
        lengths = {index: len(segment.token_ids) for index, segment in enumerate(self.segments)}
        for turn in self.turns:
            if not turn.start < turn.end <= lengths.get(turn.segment, 0):
                raise ValueError("each turn must lie within a segment")
        if any(entry.turn is not None and entry.turn >= len(self.turns) for entry in self.journal):
            raise ValueError("a journal may point only to the episode's turns")

    @property
    def prompt(self) -> Prompt:
        """The prompt of the episode's group. It is not stored with the episode, so a copy does not have it."""
        if "_prompt" not in vars(self):
            raise InstarError(f"the episode {self.episode_id} is in no group, so its prompt is not known")
        return vars(self)["_prompt"]


class FailedEpisode(Struct):
    """An episode that could not be finished. It has no reward, so it cannot slip into a baseline as a zero.

    Attributes:
        episode_id: As in `Episode`.
        reason: The kind of failure.
        error: What went wrong, for a person to read.
    """

    episode_id: str
    reason: FailReason
    error: str


class Group(Message):
    """The result of a `Task`: all its episodes, among which estimators such as GRPO compare rewards.

    A pool sends it to the trainer, and to any other subscriber, through the `trajectories` stream.

    Attributes:
        task_id: The task's id.
        purpose: The task's purpose.
        prompt: The task's prompt.
        episodes: The episodes that finished. There can be none.
        failed: The other episodes.
        eval_step: The task's `eval_step`.
    """

    task_id: Name
    purpose: Purpose
    prompt: Prompt
    episodes: list[Episode]
    failed: list[FailedEpisode] = []
    eval_step: int | None = None

    def __post_init__(self) -> None:
        for episode in self.episodes:
            vars(episode)["_prompt"] = self.prompt

    def by_player(self) -> list["Group"]:
        """Returns a group for each player, in which rewards can be compared. The first has the failed episodes."""
        players = sorted({episode.player for episode in self.episodes})
        if len(players) <= 1:
            return [self]
        groups: list[Group] = []
        for player in players:
            episodes = [episode for episode in self.episodes if episode.player == player]
            groups.append(structs.replace(self, episodes=episodes, failed=[] if groups else self.failed))
        return groups


class StepEvent(Message):
    """Says that a training step has ended. The trainer sends it to subscribers, through the `trajectories` stream.

    If a step's number comes again, a resumed run has replaced that step and all after it.

    Attributes:
        step: The step's number, from 1.
        version: The last version that was published when the step ended.
        trained: The task ids of the groups in the step's batch.
        dropped: For each group that was left out, its task id and the reason.
        metrics: The step's line of metrics.jsonl. None stands for a value that is not finite.
        trained_version: The version of the weights that the step began with.
    """

    step: int
    version: int
    trained: list[str]
    dropped: dict[str, str]
    metrics: dict[str, int | float | None]
    trained_version: int = 0


# Generation. generation.py sends and receives these.


class Generate(Message):
    """Asks for one reply. A pool sends it to a router, and a router or the trainer to an engine. `Tokens` come back.

    Attributes:
        request_id: Names the request in `Tokens`, `Working` and `Cancel`. Each attempt has an id of its own.
        token_ids: int32 [tokens]. The context to continue.
        sampling: How to sample, and when to stop.
        seed: With a token's position, it decides the random draw.
        sampled: How many of the last `token_ids` an earlier attempt at this request sampled.
        min_version: The oldest version of the policy that may serve the request.
        affinity: Requests with the same key share a prefix, so they should share an engine.
        reply_to: The id of the service that gets the `Tokens`.
        urgent: Whether the request goes ahead of the others, because the trainer waits for it.
        images: The pictures in the context.
        experts_from: Asks for the experts of each input token from this position on.
        frozen: Whether to ask the frozen model instead of the policy.
        forced: The reply's tokens, if they are given and only their log-probs are wanted.
        streams: Whether an agent reads along, so that tokens should come back often.
        forced_supports: The support of each forced token, if `sampling` cuts. They take the place of the cut.
        engine: For a retry, the engine that has sampled the reply so far, and may have more of it.
    """

    request_id: str
    token_ids: np.ndarray
    sampling: Sampling
    seed: Count = 0
    sampled: Count = 0
    min_version: int = 0
    affinity: str = ""
    reply_to: Name = ""
    urgent: bool = False
    images: list[Image] = []
    experts_from: Count | None = None
    frozen: bool = False
    forced: list[int] = []
    streams: bool = False
    forced_supports: list[bytes] = []
    engine: Name = ""

    def __post_init__(self) -> None:
        _check_vector("token_ids", self.token_ids, "int32")

    def after(self, token_ids: list[int], expert_rows: int) -> "Generate":
        """Returns the request for the rest of the reply, once these tokens and so many inputs' experts have come."""
        return structs.replace(
            self,
            token_ids=np.concatenate([self.token_ids, np.array(token_ids, np.int32)]),
            sampled=self.sampled + len(token_ids),
            experts_from=None if self.experts_from is None else self.experts_from + expert_rows,
        )


class Tokens(Message):
    """The next chunk of a reply. An engine or a router sends it to the `reply_to` of a `Generate`.

    Attributes:
        request_id: The request's id.
        offset: How many tokens of the reply came before this chunk. A gap shows that a chunk was lost.
        token_ids: The sampled tokens.
        logprobs: For each token, its log-prob in the distribution from which it was sampled.
        versions: For each token, the version of the policy that sampled it. A push can land in mid-reply.
        finish: In the last chunk, why the reply ended.
        error: In the last chunk, instead of `finish`, why the request failed.
        checksum: With `finish`, the CRC-32 of all ids of the context and the reply, as the engine had them.
        experts: Unsigned [inputs, layers with experts, top-k]. The experts of the next input tokens. They may lag
            behind `token_ids` until the last chunk.
        supports: If the settings cut: for each token, the ids that it could have been, as little-endian int32.
        top_logprobs: If the request asks for them: for each token, the likeliest ids and their log-probs, best first.
        seconds: For how long the engine sampled these tokens, not counting the wait for its first.
        engine: That engine's id.
    """

    request_id: str
    offset: Count
    token_ids: list[Int32] = []
    logprobs: list[float] = []
    versions: list[Int32] = []
    finish: Finish | None = None
    error: str | None = None
    checksum: int | None = None
    experts: np.ndarray | None = None
    supports: list[bytes] = []
    top_logprobs: list[list[tuple[Int32, float]]] = []
    seconds: float = 0.0
    engine: Name = ""

    def __post_init__(self) -> None:
        _check_experts(self.experts)
        if not len(self.token_ids) == len(self.logprobs) == len(self.versions):
            raise ValueError("token_ids, logprobs and versions must be equally long")

    def extend(self, later: "Tokens") -> None:
        """Appends the next chunk to this one, in place."""
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.versions += later.versions
        self.supports += later.supports
        self.top_logprobs += later.top_logprobs
        self.seconds += later.seconds
        self.engine = later.engine
        self.finish = later.finish
        self.checksum = later.checksum
        if self.experts is None:
            self.experts = later.experts
        elif later.experts is not None:
            self.experts = np.concatenate([self.experts, later.experts])


class Working(Message):
    """A keepalive from an engine or a router to each client, which can so tell a long wait from a lost message.

    Attributes:
        request_ids: That client's requests which are still open at the server.
    """

    request_ids: list[str]


class Cancel(Message):
    """Ends a request whose reply is no longer wanted. The sender of the `Generate` sends it to the same server.

    Attributes:
        request_id: The request's id.
    """

    request_id: str


# Journals. instar/agents/journal/ records and replays their entries.


class JournalEntry(Struct, omit_defaults=True):
    """One answer that an episode's agent was given.

    Attributes:
        kind: A model's reply, the result of `ctx.once`, or that of an `Env`'s `reset` or `step` with its snapshot.
        key: A digest of what was asked: a reply's context, or a function's name.
        occurrence: How many equal calls came before this one.
        attempt: Tells the entries of one start of the episode from those of another.
        reply: A reply's tokens. In `Episode.journal`, None if `turn` has them.
        settings: A digest of a reply's sampling settings. If it is empty, the reply serves any settings.
        call: The number from which a reply's seed was derived.
        value: A result, as msgpack.
        inputs: For a result, a digest of each of the function's inputs that a replay must have too, by name.
        after: For a result, the ids of the latest entries that the agent had been given when it made the call.
        overlapped: For a result, whether another call was open at the same time.
        turn: In `Episode.journal`, the index of the turn that this reply is.
    """

    kind: Literal["reply", "frozen_reply", "once", "step"]
    key: bytes
    occurrence: Count = 0
    attempt: Count = 0
    reply: Tokens | None = None
    settings: bytes = b""
    call: Count | None = None
    value: bytes = b""
    inputs: dict[str, bytes] = {}
    after: list[bytes] = []
    overlapped: bool = False
    turn: Count | None = None


class JournalRecord(Message):
    """An entry of an episode, or the finished episode. A pool stores it in the `journals` stream, for any pool.

    Attributes:
        index: The episode's index in its task. The indexes after the last episode's are for the scoring of the group.
        setup: A digest of the agent's code and settings.
        entry: The entry, or None for a finished episode.
        episodes: For a finished episode, an encoded `Group` with each player's `Episode`.
        transcripts: For a finished episode, each player's messages as JSON, if a reward function still needs them.
        session_id: With an entry, the id under which the episode first started. A new trainer's task has another.
    """

    index: Count
    setup: int
    entry: JournalEntry | None = None
    episodes: bytes = b""
    transcripts: bytes = b""
    session_id: str = ""


# Weight pushes, in the order of their messages. The weights themselves bypass the bus.


class TensorSpec(Struct):
    """Describes one tensor of a push.

    Attributes:
        name: Its name in the model's Hugging Face checkpoint.
        dtype: The name of its torch dtype, such as "bfloat16".
        shape: Its whole shape, however it is sharded.
    """

    name: str
    dtype: str
    shape: list[Count]


class AdapterSpec(Struct):
    """Describes one LoRA adapter of a push. The engine serves W + scale * B @ A.

    Attributes:
        name: The name of W among the push's tensors.
        rank: The inner size of B @ A.
        scale: LoRA's alpha, divided by the rank.
    """

    name: str
    rank: Positive
    scale: float


class VersionReady(Message):
    """Offers new weights. It is the trainer's request to the broadcaster, which answers with a `PushPlan`.

    Attributes:
        version: The number of the new weights.
        tensors: What will be sent, in order.
        store_host: The host of the trainer's torch.distributed store, on which the process group forms.
        store_port: The store's port.
        gpu: The UUID of the GPU from which the trainer sends, or None for a CPU.
        timeout: Seconds for the process group to form, and for each bucket of weights to arrive.
        base: The version from which the trainer could send a delta, if any.
        adapters: Those that the engines must merge into `tensors`. A delta then consists of the adapters.
    """

    version: Count
    tensors: list[TensorSpec]
    store_host: str
    store_port: int
    gpu: str | None
    timeout: float
    base: int | None = None
    adapters: list[AdapterSpec] = []

    @property
    def load_seconds(self) -> float:
        """The time allowed for an engine's whole load: two timeouts, and another for each four billion weights."""
        weights = sum(math.prod(tensor.shape) for tensor in self.tensors)
        return self.timeout * (2 + weights / _WEIGHTS_PER_TIMEOUT)


class PrepareWeights(Message):
    """Asks whether an engine can take a push, and changes nothing. The broadcaster asks, and the answer is `Done`.

    Attributes:
        tensors: The offer's tensors, which must be exactly those of the engine's model.
    """

    tensors: list[TensorSpec]


class PushPlan(Message):
    """Says who takes part in a push. The broadcaster sends it to the trainer, and to engines inside `LoadWeights`.

    Attributes:
        push_id: Names this push.
        offer: The trainer's request.
        group_id: Names the process group. It stays the same for as long as that group can be used.
        backend: The process group's torch.distributed backend.
        world_size: The number of ranks in the process group. The trainer is rank 0.
        first_ranks: For each engine's id, the first of its consecutive ranks. Empty if no engine needs the version.
        delta: Whether only the changes since the offer's `base` are sent.
    """

    push_id: str
    offer: VersionReady
    group_id: str
    backend: Literal["nccl", "gloo"]
    world_size: int
    first_ranks: dict[str, int]
    delta: bool = False


class LoadWeights(Message):
    """Has an engine receive a push and swap it in. The broadcaster asks, and gets `Done` once the engine serves it.

    Attributes:
        plan: The same plan that the trainer has.
    """

    plan: PushPlan


class PolicyEvent(Message):
    """The outcome of a push. The broadcaster sends it to the trainer and subscribers, through the `policy` stream.

    Attributes:
        push_id: The plan's `push_id`.
        version: The version that was pushed.
        loaded: The ids of the engines that now serve that version.
        failed: For each other engine in the plan, its id and the error.
        seconds: The time from the plan to the last engine's answer.
    """

    push_id: str
    version: int
    loaded: list[str]
    failed: dict[str, str]
    seconds: float


# Presence


class EngineState(Struct):
    """What an engine serves and what it can do, as told in its heartbeats.

    Attributes:
        version: The version of its weights. None until a push completes, and again after a push breaks off.
        gpus: For each of its ranks that receives weights, the GPU's UUID, or None for a CPU.
        keeps_kv: Whether running requests go on with the old weights' keys and values after a push.
        has_experts: Whether it can tell which experts each token was routed to.
        frozen: Whether it serves the frozen model, which takes no pushes.
        vocabulary: A digest of its tokenizer's vocabulary.
        base: The version to which it could apply a delta, if any.
        max_length: The most tokens in a request's context and reply together. None from an older Instar.
        takes_images: Whether requests may have images.
        occupancy: The share of the requests that it can advance at once which it had, over the last second.
    """

    version: int | None
    gpus: list[str | None]
    keeps_kv: bool = False
    has_experts: bool = False
    frozen: bool = False
    vocabulary: str = ""
    base: int | None = None
    max_length: int | None = None
    takes_images: bool = False
    occupancy: float | None = None


class Heartbeat(Message):
    """Says that a service is alive. Each service sends it, each second and at each change, to all who watch its role.

    Attributes:
        role: Which of the five services it is.
        id: Its name in the run, which is also the address of its mailbox.
        host: The name of its machine.
        pid: Its process id there.
        started: The Unix time of its start, which tells a restarted service from the one that had its id before.
        metrics_url: Where Prometheus can scrape it.
        state: Only a service that is "up" takes new work.
        engine: The state of an engine that has loaded its model. None from any other service.
        problem: Why the service cannot do its job, if it knows that it cannot.
    """

    role: Role
    id: Name
    host: str
    pid: int
    started: float
    metrics_url: str
    state: Literal["starting", "up", "draining"]
    engine: EngineState | None = None
    problem: str = ""


# What any service may send


class Done(Message):
    """The answer to a request that has no result. As a request, it asks whether a service with that id is alive."""


class Failure(Message):
    """The answer to a request that failed. `Bus.request` raises it at the asker as an InstarError.

    Attributes:
        error: The id of the service that was asked, and what went wrong.
    """

    error: str


class Reference(Message):
    """Stands in for a message above the NATS server's payload limit. `Bus` makes and follows references by itself.

    Attributes:
        bucket: The object store that has the message's bytes.
        name: The object's name in that store.
    """

    bucket: str
    name: Annotated[Name, Meta(min_length=1)]


def _check_vector(name: str, array: np.ndarray, dtype: str) -> None:
    if array.ndim != 1 or array.dtype != dtype:
        raise ValueError(f"{name} must be a vector of {dtype}")


def _check_experts(experts: np.ndarray | None) -> None:
    if experts is not None and (experts.ndim != 3 or experts.dtype.kind != "u"):
        raise ValueError("experts must be unsigned integers of shape [tokens, layers, top-k]")
