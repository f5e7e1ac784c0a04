"""The pool's answers to one worker's requests. A reply or a result is in the journal before the worker hears of it.

Requests for tokens are not retried here. instar_protocol/generation.py does that.
"""

import asyncio
from collections.abc import Mapping

from instar_protocol.actor import Actor
from instar_protocol.codec import decode, encode
from instar_protocol.generation import Dispatcher, GenerationError
from instar_protocol.messages import Generate, Tokens
from instar_services.agent_pool.jobs import Job
from instar_services.agent_pool.link import Link, Record, Recorded, Reply, Request


class WorkerRequests:
    """Answers the worker at the other end of `link`. `jobs` has that worker's current jobs, by number."""

    def __init__(self, actor: Actor, routers: Dispatcher, link: Link, jobs: Mapping[int, Job]) -> None:
        self._actor = actor
        self._routers = routers
        self._link = link
        self._jobs = jobs
        self._open: dict[int, tuple[Request, asyncio.Task[Tokens]]] = {}  # by request number

    def generate(self, request: Request) -> None:
        """Gets the reply from a router, or takes over the same request from a lost worker."""
        job = self._jobs.get(request.episode_number)
        orphan = job.orphans.pop(request.generate, None) if job and job.orphans else None
        sampling = orphan or self._actor.spawn(self._sample(request))
        self._open[request.request_number] = request, sampling
        sampling.add_done_callback(lambda _: self._answer(request, sampling))

    def cancel(self, request_number: int) -> None:
        """Cancels a request, if it is still open."""
        if request_number in self._open:
            _, sampling = self._open.pop(request_number)
            sampling.cancel()

    def record(self, message: Record) -> None:
        """Adds a result to its episode's journal."""
        self._send_once_stored(Recorded(message.request_number), message.episode_number, message.record)

    def close(self) -> None:
        """Leaves the open requests to their episodes' replays, and cancels those that will have none."""
        for request, sampling in self._open.values():
            job = self._jobs.get(request.episode_number)
            if job and job.journal and not job.outcome.done():
                job.orphans[request.generate] = sampling
            else:
                sampling.cancel()
        self._open.clear()

    async def _sample(self, message: Request) -> Tokens:
        def forward(chunk: Tokens) -> None:
            self._link.send(Reply(message.request_number, encode(chunk)))

        request = decode(message.generate)
        assert isinstance(request, Generate)
        try:
            return await self._routers.generate(request, on_tokens=forward if request.streams else None)
        except GenerationError as error:
            return Tokens(request.request_id, offset=0, error=str(error))

    def _answer(self, request: Request, sampling: asyncio.Task[Tokens]) -> None:
        is_wanted = self._open.pop(request.request_number, None) is not None
        if not is_wanted or sampling.cancelled() or sampling.exception():  # an exception ends the actor
            return
        reply = sampling.result()
        record = request.record
        if record and record.entry and reply.error is None:
            record.entry.reply = reply
            data = encode(record)
            self._send_once_stored(Reply(request.request_number, data, whole=True), request.episode_number, data)
        else:
            self._link.send(Reply(request.request_number, encode(reply), whole=True))

    def _send_once_stored(self, answer: Reply | Recorded, episode_number: int, record: bytes) -> None:
        job = self._jobs.get(episode_number)
        if job and job.journal:
            job.journal.add(job.index, record).add_done_callback(lambda _: self._link.send(answer))
        else:  # the episode is being stopped, and another attempt may have its journal by now
            self._link.send(answer)
