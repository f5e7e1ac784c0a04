"""The pool's side of a task's journal: a copy for a worker that takes over, and one on the bus for another pool."""

import asyncio
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec
import numpy as np

from instar.agents.transcript import Side
from instar.tokens.token_tree import check_token_identity
from instar_protocol.actor import Actor
from instar_protocol.codec import decode, encode
from instar_protocol.errors import InstarError, MalformedMessage
from instar_protocol.journals import JournalStore
from instar_protocol.messages import Group, JournalRecord, Task
from instar_protocol.seeds import derive_seed
from instar_services.agent_pool.link import PackedSides

log = logging.getLogger("instar.agent_pool")

MAX_JOURNAL_BYTES = 128 * 2**20  # of one episode's entries

_STORE_SECONDS = 30  # that an episode waits for the bus to store a record. The write goes on after that.


class TaskJournal:
    """The journals of a task's episodes, by their index. `agent_id` is a digest of the agent's code and settings.

    Attributes:
        setup: A digest of all that shapes an episode besides its replies. A resume may have changed it.
    """

    def __init__(self, actor: Actor, task: Task, agent_id: int) -> None:
        self.setup = derive_seed(agent_id, task.sampling, task.max_length, task.wants_experts)
        self._actor = actor
        self._store = JournalStore(actor.bus)
        self._task = task
        self._records = defaultdict[int, list[bytes]](list)  # those with an entry, encoded
        self._bytes = Counter[int]()
        self._finished: dict[int, list[Side]] = {}

    async def load(self) -> None:
        """Reads what earlier attempts have stored, and keeps what still applies."""
        by_index = defaultdict[int, list[JournalRecord]](list)
        has_finished = set[int]()  # the indexes whose last record is the finished episode
        for data in await self._store.read(self._task.journal):
            try:
                record = decode(data)
                if isinstance(record, JournalRecord) and record.entry:
                    by_index[record.index].append(record)
                    has_finished.discard(record.index)
                elif isinstance(record, JournalRecord):
                    self._take_finished(record)
                    has_finished.add(record.index)
            except (MalformedMessage, msgspec.DecodeError) as error:
                log.warning("a record in the journal of %s is set aside: %s", self._task.task_id, error)
        for index, records in by_index.items():
            if index not in self._finished:
                session = [record for record in records if record.session_id == records[-1].session_id]
                await self._take_entries(index, session, is_undone=index in has_finished)

    def records(self, index: int) -> list[bytes]:
        """Returns an episode's entries so far, each as an encoded `JournalRecord`."""
        return self._records[index]

    def finished(self, index: int) -> list[Side] | None:
        """Returns an episode that an earlier attempt has finished, or None."""
        return self._finished.pop(index, None)

    def add(self, index: int, record: bytes) -> asyncio.Task[None]:
        """Adds a record with an entry at once. Returns a task that ends when the episode may go on."""
        was_full = self._bytes[index] > MAX_JOURNAL_BYTES
        self._bytes[index] += len(record)
        if self._bytes[index] <= MAX_JOURNAL_BYTES:
            self._records[index].append(record)
            return self._actor.spawn(self._write(record))
        if not was_full:
            mebibytes = MAX_JOURNAL_BYTES >> 20
            log.warning("an episode's journal has passed %d MiB, so a fault will repeat its later turns", mebibytes)
        return self._actor.spawn(asyncio.sleep(0))

    def finish(self, index: int, packed: PackedSides) -> None:
        """Stores a finished episode, whose group may have a long way to go. If that fails, its entries remain."""
        self._records.pop(index, None)
        record = encode(JournalRecord(index, self.setup, None, packed.group, packed.transcripts))
        self._actor.spawn(self._append_finished(record))

    async def _take_entries(self, index: int, records: list[JournalRecord], is_undone: bool) -> None:
        """Takes up an episode's latest session, or starts another with what that leaves of use.

        The world outside has the effects of all that a session did. If any of it is undone, the episode must not go on
        in that world. So it gets a new session id, and each `once` runs again.
        """
        valid = [record for record in records if self._is_valid(record)]
        is_undone |= len(valid) < len(records) or any(record.setup != self.setup for record in records)
        if not is_undone:
            self._records[index] = [encode(record) for record in records]
            self._bytes[index] = sum(map(len, self._records[index]))
            return
        session_id = f"{self._task.task_id}-{index}"
        if session_id == records[-1].session_id:  # the same task, in a pool with another agent
            session_id += f"-{secrets.token_hex(3)}"
        for record in valid:
            if record.entry and record.entry.kind != "once":
                await self.add(index, encode(JournalRecord(index, self.setup, record.entry, session_id=session_id)))

    def _is_valid(self, record: JournalRecord) -> bool:
        entry = record.entry
        if entry and entry.kind == "reply" and entry.reply:  # which does not depend on the agent's code
            return self._may_train(entry.reply.versions)
        return record.setup == self.setup

    def _take_finished(self, record: JournalRecord) -> None:
        if record.setup != self.setup:
            return
        sides = PackedSides(record.episodes, record.transcripts).unpack()
        assert isinstance(sides, list)
        try:
            check_token_identity([Group("", "train", self._task.prompt, [side.episode for side in sides])])
        except InstarError:  # it has stopped one trainer, and would stop each later one
            return
        segments = [segment for side in sides for segment in side.episode.segments]
        if all(self._may_train(np.unique(segment.versions[segment.loss_mask])) for segment in segments):
            for side in sides:  # a new trainer has given the task a new id
                _, slash, player = side.episode.episode_id.partition("/")
                side.episode.episode_id = f"{self._task.task_id}-{record.index}{slash}{player}"
            self._finished[record.index] = sides

    def _may_train(self, versions: Iterable[int]) -> bool:
        """Returns False if a resume has rolled any of the versions back."""
        spans = self._task.earlier_versions
        older = {version for version in versions if version < self._task.min_version}
        return all(any(first <= version <= last for first, last in spans) for version in older)

    async def _write(self, record: bytes) -> None:
        await asyncio.wait([self._actor.spawn(self._append(record))], timeout=_STORE_SECONDS)

    async def _append_finished(self, record: bytes) -> None:
        if not await self._store.append_quickly(self._task.journal, record):
            await self._append(record)

    async def _append(self, record: bytes) -> None:
        try:
            await self._store.append(self._task.journal, record)
        except InstarError as error:  # the episode itself is unharmed
            log.warning("%s. If this pool dies, its episodes will repeat some turns", error)
