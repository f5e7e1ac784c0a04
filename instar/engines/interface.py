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
    """One replica of the model. A push calls `stage_weights`, `pause`, `load_weights` and `resume`, in that order."""

    version: int | None  # of the weights; with None the engine samples nothing, and requests wait
    gpus: list[str | None]  # for each rank that receives a push: its GPU's UUID, or None on a CPU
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
        """Raises InstarError, naming the tensor, unless these are exactly the engine's tensors."""

    async def keep_loaded_weights(self) -> None:
        """Serves the weights that the engine started with as version 0, in place of waiting for a push."""

    async def prepare_for_pushes(self) -> None:
        """Runs once, before any push. Raises InstarError, naming the tensor, if a push could not be proved."""

    async def stage_weights(self, plan: PushPlan, first_rank: int, staging: Staging) -> bool:
        """Receives a push into a second copy, while sampling goes on. Returns False if it did not, as without room.

        The engine's ranks have consecutive numbers in the push group, from `first_rank` on.
        """

    async def pause(self) -> None:
        """Returns once no token is being sampled. Open requests stay open, and new ones wait."""

    async def load_weights(self, plan: PushPlan, first_rank: int) -> None:
        """While paused, writes the push into the model and reads it back. A push that is not staged is received now.

        If the push breaks off, or the model has other weights than were pushed, `version` is None.
        """

    async def resume(self) -> None:
        """Ends a pause. Sampling goes on if the engine has a version."""

    async def close(self) -> None:
        """Stops the engine's threads and processes."""
