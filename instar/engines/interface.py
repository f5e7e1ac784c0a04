"""What the engine service needs from a backend."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any, Protocol

from instar_protocol.messages import Generate, PushPlan, Staging, TensorSpec, Tokens


@dataclass
class EngineStats:
    """Totals since the engine started."""

    computed_tokens: int = 0  # went through the model
    reused_tokens: int = 0  # came from the prefix cache or from another request's work
    busy_seconds: float = 0.0


class Engine(Protocol):
    version: int | None  # of the weights; with None the engine samples nothing, and requests wait
    gpus: list[str | None]  # one entry for each rank that receives shards
    keeps_kv: bool  # whether running requests keep their keys and values across a push
    has_experts: bool  # whether requests may set `experts_from`
    takes_images: bool
    max_length: int  # of a request's context and reply together
    tokenizer: Any
    stats: EngineStats

    def generate(self, request: Generate) -> AsyncGenerator[Tokens, None]:
        """Yields tokens as they come, each with its log-prob under the version that sampled it.

        Raises InstarError for a request that cannot be served. Closing the generator ends the request.
        """

    def check_weights(self, tensors: list[TensorSpec]) -> None:
        """Raises InstarError, naming the tensor, unless these are exactly the weights that it holds."""

    async def keep_loaded_weights(self) -> None:
        """Serves the weights that it started with as version 0, in place of waiting for a push."""

    async def prepare_for_pushes(self) -> None:
        """Comes once, before the first. Raises InstarError, naming the tensor, if a push could not be proved."""

    async def stage_weights(self, plan: PushPlan, first_rank: int, staging: Staging) -> bool:
        """Receives a push beside the weights that it goes on serving. Returns False if it has no room."""

    async def pause(self) -> None:
        """Returns once no token is being sampled. Open requests stay open, and new ones wait."""

    async def load_weights(self, plan: PushPlan, first_rank: int) -> None:
        """While paused, takes the staged push, or else receives it, and reads its weights back.

        If that breaks off or they differ, `version` is None.
        """

    async def resume(self) -> None: ...

    async def close(self) -> None: ...
