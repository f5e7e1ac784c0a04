"""Answers an episode's calls from its journal where that is right, and records all other answers.

The agent's code always runs from its start, and its concurrent calls may come in any order. So an entry is found by
what was asked, and not by its place:

- A reply is a true sample for its context and settings, whatever else the agent has done. It is always used.
- A result also depends on all that the agent did before. It is dropped once the episode has taken another way.
"""

import asyncio
import contextlib
import functools
import itertools
import secrets
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Literal

from instar.agents.journal.digests import entry_id
from instar.agents.journal.inputs import Inputs
from instar_protocol.messages import JournalEntry, Tokens

Store = Callable[[JournalEntry], Awaitable[None]]

_CATCH_UP_SECONDS = 5.0  # that concurrent calls get in all, for another of the agent's branches to be replayed as far
_POLL_SECONDS = 0.02


class Journal:
    """One attempt at an episode. Its methods may be awaited on any event loop.

    Args:
        earlier: What earlier attempts have recorded, oldest first.
        shared: The entries before the episode's fork. Their replies do not train.
        store: Makes a new result last. The agent does not get the result before that is done.
        session_id: The id under which the episode first started, if that is known.

    Attributes:
        delivered: The entries that the agent has been given, in order.
        replayed: Those of them that were not made in this attempt.
    """

    def __init__(
        self,
        earlier: Sequence[JournalEntry] = (),
        shared: Sequence[JournalEntry] = (),
        store: Store | None = None,
        session_id: str = "",
    ) -> None:
        self.session_id = session_id
        self.delivered: list[JournalEntry] = []
        self.replayed: list[JournalEntry] = []
        self._shared = {id(entry): entry for entry in shared}
        self._shared_replies = {id(entry.reply) for entry in shared if entry.reply}
        self._store = store
        self._is_session_stored = bool(earlier)
        self._attempt = secrets.randbits(63)
        self._lock = threading.Lock()

        self._replies = defaultdict[tuple[bytes, int], list[JournalEntry]](list)  # by key and occurrence, best first
        self._results = defaultdict[bytes, list[JournalEntry]](list)  # by key, best first
        self._after: dict[bytes, list[bytes]] = {}  # `JournalEntry.after`, by the entry's id
        for entry in [*shared, *reversed(earlier)]:
            if entry.reply:
                self._replies[entry.key, entry.occurrence].append(entry)
            else:
                self._results[entry.key].append(entry)
            self._after[entry_id(entry)] = entry.after
        # A call's number is in its seed. A new call must not repeat the draws of a recorded one.
        taken = {entry.call for entry in earlier}
        self._free_calls = (call for call in itertools.count() if call not in taken)

        self._occurrences = defaultdict[bytes, set[int]](set)  # by key, those of the replies asked for so far
        self._asked = defaultdict[bytes, list[dict[str, bytes]]](list)  # by key, the inputs of each call for a result
        self._products: set[bytes] = set()  # see `Inputs.comparable`
        self._started_calls = self._ended_calls = 0
        self._patience = _CATCH_UP_SECONDS
        self._attempt_of: dict[bytes, int] = {}  # of each delivered entry, by its id
        self._latest: list[bytes] = []  # the ids of the delivered entries that no delivered result came after

    async def reply(
        self, key: bytes, settings: bytes, sample: Callable[[JournalEntry], Awaitable[Tokens]], *, frozen: bool
    ) -> Tokens:
        """Returns the recorded reply to a context's key, or else that of `sample`.

        `sample` is given the new entry, which lacks only its reply. It stores the two together, if anything is stored.
        """
        occurrence = self._next_occurrence(key)
        try:
            recorded = self._replies.get((key, occurrence), [])
            entry = next((each for each in recorded if each.settings in (b"", settings)), None)
            if entry is None:
                with self._lock:
                    call = next(self._free_calls)
                kind: Literal["reply", "frozen_reply"] = "frozen_reply" if frozen else "reply"
                entry = JournalEntry(kind, key, occurrence, self._attempt, settings=settings, call=call)
                with self._open_call():
                    entry.reply = await sample(entry)
        except BaseException:
            with self._lock:  # the client's retry takes this place, where a replay will look first
                self._occurrences[key].remove(occurrence)
            raise
        self._deliver(entry)
        assert entry.reply
        return entry.reply

    async def result(
        self,
        kind: Literal["once", "step"],
        key: bytes,
        run: Callable[[], Awaitable[bytes]],
        inputs: Inputs | None = None,
    ) -> bytes:
        """Returns the recorded result of a call with the same key and inputs, or else that of `run`."""
        given = inputs.digests if inputs else {}
        with self._lock:
            after = self._latest
            earlier_calls = list(self._asked[key])
            self._asked[key].append(given)

        @functools.cache
        def occurrence(*compared: tuple[str, bytes]) -> int:
            return sum(call.items() >= set(compared) for call in earlier_calls)

        with self._open_call() as has_overlapped:
            for entry in self._results[key]:
                is_equal = entry.inputs.items() <= given.items()
                if is_equal and entry.occurrence == occurrence(*entry.inputs.items()) and await self._applies(entry):
                    break
            else:
                if kind == "once":
                    await self._store_session()
                entry = JournalEntry(kind, key, attempt=self._attempt, value=await run(), after=after)
                entry.inputs = inputs.comparable(self._products) if inputs else {}
                entry.occurrence = occurrence(*entry.inputs.items())
                entry.overlapped = has_overlapped()
                if self._store:
                    await self._store(entry)
        self._deliver(entry)
        return entry.value

    def is_shared(self, reply: Tokens) -> bool:
        """Returns whether a reply from this journal comes before the episode's fork, and so must not train."""
        return id(reply) in self._shared_replies

    def own_entries(self) -> list[JournalEntry]:
        """Returns the delivered entries, apart from those before the episode's fork."""
        return [entry for entry in self.delivered if id(entry) not in self._shared]

    def has_passed_fork(self) -> bool:
        """Returns whether the agent has asked for each reply before its fork, if it has a fork."""
        return self._shared_replies <= {id(entry.reply) for entry in self.delivered}

    async def _store_session(self) -> None:
        """Any stored entry keeps the session's id. A side effect may be named after that, so one must come first."""
        if self._store and not self._is_session_stored and not self.own_entries():
            await self._store(JournalEntry("once", key=b""))
        self._is_session_stored = True

    def _next_occurrence(self, key: bytes) -> int:
        """Numbers equal calls in the order of asking. In the order of answering, the shortest reply would be first."""
        with self._lock:
            asked = self._occurrences[key]
            occurrence = next(number for number in itertools.count() if number not in asked)
            asked.add(occurrence)
        return occurrence

    @contextlib.contextmanager
    def _open_call(self) -> Iterator[Callable[[], bool]]:
        """Gives a function that tells whether any other call has been open beside this one."""
        with self._lock:
            ended_before = self._ended_calls
            self._started_calls += 1
        try:
            yield lambda: self._started_calls - ended_before > 1
        finally:
            with self._lock:
                self._ended_calls += 1

    async def _applies(self, result: JournalEntry) -> bool:
        """Returns False if the episode has taken another way since: it has been given something new.

        Among concurrent calls that alone is no sign, since one that was under way is answered anew. There, the agent
        must also have missed something that came before the result.
        """
        if result.after == self._latest or id(result) in self._shared:
            return True
        before = set(self._ancestors(result))
        with self._lock:
            others = {attempt for name, attempt in self._attempt_of.items() if name not in before}
        if others <= {result.attempt}:
            return True
        if not result.overlapped:
            return False
        while not all(name in self._attempt_of for name in before):
            if self._patience <= 0:
                return False
            self._patience -= _POLL_SECONDS
            await asyncio.sleep(_POLL_SECONDS)
        return True

    def _ancestors(self, result: JournalEntry) -> Iterator[bytes]:
        """Yields the id of each entry that the agent had been given when it made the result's call."""
        seen = set()
        waiting = list(result.after)
        while waiting:
            name = waiting.pop()
            if name not in seen:
                seen.add(name)
                waiting += self._after.get(name, [])
                yield name

    def _deliver(self, entry: JournalEntry) -> None:
        name = entry_id(entry)
        with self._lock:
            self.delivered.append(entry)
            if entry.attempt != self._attempt:
                self.replayed.append(entry)
            self._attempt_of[name] = entry.attempt
            self._after[name] = entry.after
            self._latest = [*(earlier for earlier in self._latest if earlier not in entry.after), name]
