"""Says which tokens a grammar allows next. llguidance does the work, and grammars are in its form of Lark."""

import functools
import re
import threading
from collections.abc import Sequence
from typing import Any

import llguidance

from instar_protocol.errors import InstarError

_CACHED_GRAMMARS = 256
_ERROR_CHARACTERS = 400
# llguidance's errors point into our grammar, which the user has not written, and append it and their whole state.
_ABOUT_THE_GRAMMAR = re.compile(r"^at \d+\(\d+\): |\n *\d+ \|.*|<state>.*", re.DOTALL)


class GrammarError(InstarError):
    """A grammar cannot be compiled, or a reply cannot go on within it."""


class Grammars:
    """Compiles grammars for one tokenizer. `width` is the number of logits in a row, by default one for each token."""

    def __init__(self, tokenizer: Any, width: int = 0) -> None:
        self._tokenizer = tokenizer
        self._width = width
        self._vocabulary = functools.cache(self._read_vocabulary)  # which takes up to a second
        self._vocabulary_lock = threading.Lock()  # or each of a group's first requests would read its own
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def start(self, grammar: str, stop_token_ids: Sequence[int]) -> "GrammarState":
        """Returns the state before a reply's first token. Where the grammar may end, it allows the stop tokens."""
        return GrammarState(self._compiled(grammar, tuple(stop_token_ids)).deep_copy())

    def _read_vocabulary(self, stop_token_ids: tuple[int, ...]) -> llguidance.LLTokenizer:
        from llguidance.hf import from_tokenizer  # it imports Transformers, which `import instar` must not

        if not stop_token_ids:
            raise GrammarError("a constrained reply needs a stop token, and this model has none")
        width = max(self._width, len(self._tokenizer))
        try:
            return from_tokenizer(self._tokenizer, width, list(stop_token_ids))
        except ValueError as error:
            raise GrammarError(f"replies cannot be constrained with this model's tokenizer: {error}") from None

    def _compile(self, grammar: str, stop_token_ids: tuple[int, ...]) -> llguidance.LLMatcher:
        with self._vocabulary_lock:
            vocabulary = self._vocabulary(stop_token_ids)
        matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        _raise_if_failed(matcher, "the constraint cannot be compiled")
        return matcher


class GrammarState:
    """One reply's place in a grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> bytes:
        """Returns a bit for each token id, from the lowest bit of the first byte on: whether it may come next."""
        bits = self._matcher.compute_bitmask()
        _raise_if_failed(self._matcher, "the constraint is too complex to follow")
        return bits

    def add(self, token: int) -> None:
        """Moves on by one token. Raises GrammarError if the grammar does not allow it."""
        self._matcher.consume_token(token)
        _raise_if_failed(self._matcher, f"a reply has left its constraint at token {token}")


def _raise_if_failed(matcher: llguidance.LLMatcher, problem: str) -> None:
    if matcher.is_error():
        cause = _ABOUT_THE_GRAMMAR.sub("", matcher.get_error()).strip()
        raise GrammarError(f"{problem}: {cause[:_ERROR_CHARACTERS]}")
