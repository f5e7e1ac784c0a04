"""Applies what a reply's settings and earlier tokens do to the logits of its next token."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from instar.sampling.grammar import Grammars, GrammarState
from instar_protocol.messages import SUPPORT_DTYPE, Generate, Sampling

_BITS_PER_BYTE = 8


@dataclass(frozen=True)
class Draw:
    """All that shapes one token's distribution, but for the weights.

    Attributes:
        sampling: The reply's settings.
        token_ids: All ids before the token: the context, and then the reply so far.
        reply_start: The length of the context.
        allowed: What the grammar allows, as `GrammarState.allowed` gives it.
        support: The ids that the cut left, for a token that has been sampled already.
    """

    sampling: Sampling
    token_ids: np.ndarray
    reply_start: int
    allowed: bytes | None = None
    support: bytes | None = None


class ReplyState:
    """Follows one reply token by token, and gives the `Draw` for each.

    Attributes:
        sampling: The reply's settings.
        length: How many ids the context and the reply so far have.
    """

    def __init__(
        self, sampling: Sampling, context: np.ndarray, grammars: Grammars, supports: Sequence[bytes] = ()
    ) -> None:
        """`supports` are those of a reply that is scored and not sampled, with an entry for each of its tokens."""
        self.sampling = sampling
        self.length = len(context)
        self._reply_start = len(context)
        self._token_ids = np.concatenate([context, np.zeros(sampling.max_tokens, context.dtype)])
        self._supports = supports
        self._grammar: GrammarState | None = None
        if sampling.grammar and not supports:  # a support lies within what the grammar allowed
            self._grammar = grammars.start(sampling.grammar, sampling.stop_token_ids)

    @classmethod
    def of(cls, request: Generate, grammars: Grammars) -> "ReplyState":
        """Returns the state in which a request starts, which is after what its earlier attempts sampled."""
        reply_start = len(request.token_ids) - request.sampled
        state = cls(request.sampling, request.token_ids[:reply_start], grammars, request.forced_supports)
        for token in request.token_ids[reply_start:].tolist():
            state.add(token)
        return state

    @property
    def sampled(self) -> int:
        """The length of the reply so far."""
        return self.length - self._reply_start

    def add(self, token: int) -> None:
        """Appends a token to the reply. Raises GrammarError if the grammar does not allow it."""
        if self._grammar:
            self._grammar.add(token)
        self._token_ids[self.length] = token
        self.length += 1

    def next_draw(self) -> Draw:
        """Returns the draw of the next token. Raises GrammarError if the grammar cannot go on."""
        allowed = self._grammar.allowed() if self._grammar else None
        support = self._supports[self.sampled] if self._supports else None
        return Draw(self.sampling, self._token_ids[: self.length], self._reply_start, allowed, support)


def shape_logits(logits: torch.Tensor, draws: Sequence[Draw | None]) -> torch.Tensor:
    """Returns float32 logits [rows, vocabulary] with each row's bias and penalties, and -inf for what it cannot draw.

    A row whose draw is None stays as it is. Gradients pass through.
    """
    logits = logits.to(torch.float32, copy=True)
    by_row = {row: draw for row, draw in enumerate(draws) if draw}
    _add_bias(logits, by_row)
    _scale_repeated(logits, by_row)
    _subtract_counts(logits, by_row)
    _keep_allowed(logits, by_row)
    _keep_supports(logits, by_row)
    return logits


class _Entries:
    """Collects places in a matrix of logits, with a number for each, so that one operation serves all rows."""

    def __init__(self) -> None:
        self._rows: list[np.ndarray] = []
        self._token_ids: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, row: int, token_ids: np.ndarray, values: np.ndarray | float = 0.0) -> None:
        self._rows.append(np.full(len(token_ids), row))
        self._token_ids.append(token_ids)
        self._values.append(np.full(len(token_ids), values, np.float32))

    def places(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        places = np.stack([np.concatenate(self._rows), np.concatenate(self._token_ids)])
        rows, token_ids = torch.from_numpy(places).to(device)
        return rows, token_ids

    def values(self, device: torch.device) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(self._values)).to(device)


def _add_bias(logits: torch.Tensor, draws: dict[int, Draw]) -> None:
    biases = _Entries()
    for row, draw in draws.items():
        if bias := draw.sampling.logit_bias:
            biases.add(row, np.array(list(bias)), np.array(list(bias.values())))
    if biases:
        logits[biases.places(logits.device)] += biases.values(logits.device)


def _scale_repeated(logits: torch.Tensor, draws: dict[int, Draw]) -> None:
    """The repetition penalty, as Transformers and vLLM have it. It counts the context too."""
    repeated = _Entries()
    for row, draw in draws.items():
        if draw.sampling.repetition_penalty != 1:
            repeated.add(row, np.flatnonzero(np.bincount(draw.token_ids)), draw.sampling.repetition_penalty)
    if repeated:
        places = repeated.places(logits.device)
        penalties = repeated.values(logits.device)
        before = logits[places]
        logits[places] = torch.where(before > 0, before / penalties, before * penalties)


def _subtract_counts(logits: torch.Tensor, draws: dict[int, Draw]) -> None:
    """The presence and frequency penalties, as OpenAI has them. They count the reply alone."""
    penalties = _Entries()
    for row, draw in draws.items():
        presence = draw.sampling.presence_penalty
        frequency = draw.sampling.frequency_penalty
        if presence or frequency:
            token_ids, counts = np.unique(draw.token_ids[draw.reply_start :], return_counts=True)
            penalties.add(row, token_ids, presence + frequency * counts)
    if penalties:
        logits[penalties.places(logits.device)] -= penalties.values(logits.device)


def _keep_allowed(logits: torch.Tensor, draws: dict[int, Draw]) -> None:
    masks = {row: draw.allowed for row, draw in draws.items() if draw.allowed is not None}
    if not masks:
        return
    device = logits.device
    packed = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8).to(device)
    bit_values = 2 ** torch.arange(_BITS_PER_BYTE, dtype=torch.uint8, device=device)
    is_cleared = (packed[:, None] & bit_values) == 0
    banned = torch.zeros_like(logits, dtype=torch.bool)
    banned[list(masks)] = is_cleared.view(len(masks), -1)[:, : logits.shape[1]]
    logits.masked_fill_(banned, -torch.inf)


def _keep_supports(logits: torch.Tensor, draws: dict[int, Draw]) -> None:
    supports = _Entries()
    rows = []
    for row, draw in draws.items():
        if draw.support is not None:
            supports.add(row, np.frombuffer(draw.support, SUPPORT_DTYPE))
            rows.append(row)
    if supports:
        banned = torch.zeros_like(logits, dtype=torch.bool)
        banned[rows] = True
        banned[supports.places(logits.device)] = False
        logits.masked_fill_(banned, -torch.inf)
