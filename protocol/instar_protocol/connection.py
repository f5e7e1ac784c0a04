"""A connection to NATS that comes back from any fault, and says what is wrong while it is away.

nats-py reconnects by itself after the server has gone. But it closes for good after most of a server's `-ERR` lines,
and it never asks again for a subscription that the server has denied. In those cases a new client takes its place.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from instar_protocol.access import BusAddress
from instar_protocol.errors import InstarError, describe

log = logging.getLogger("instar.bus")

# What a server that is down, or only just back, can cause.
OUTAGE_ERRORS = (TimeoutError, OSError, nats.errors.Error)

_RECONNECT_SECONDS = 1
_PING_SECONDS = 20  # pings find a connection that died without a word
_CLOSE_SECONDS = 2
_CHECK_SECONDS = 0.5
_REPLACE_SECONDS = 30  # without a connection, after which a client's own attempts are no longer trusted
_DENIAL_SECONDS = 5  # for which a subject that the server has denied counts as a problem, and is not asked for

OnMessage = Callable[[Msg], Awaitable[None]]


class Connection:
    """Keeps a client of nats-py connected, with all its subscriptions.

    Attributes:
        client: The current client. Do not keep it, since another may replace it.
        breaks: A number that grows whenever the connection is lost. After a break, the server may have another store.
    """

    def __init__(self, address: BusAddress) -> None:
        self.client = Client()
        self.breaks = 0
        self._address = address
        self._subscriptions: list[tuple[str, OnMessage]] = []
        self._keeper: asyncio.Task[None] | None = None  # None once the connection is closed for good
        self._last_error: Exception | None = None
        self._denial = ""  # what the server said when it last denied us a subject
        self._denied_until = 0.0
        self._subscribe_again_at = math.inf  # finite while the server has denied a subscription

    @property
    def problem(self) -> str:
        """Why messages cannot travel at the moment, or ""."""
        if not self.client.is_connected:
            return self._describe_outage(self._last_error)
        if self._subscribe_again_at < math.inf or time.monotonic() < self._denied_until:
            return f"the bus denies access: {self._denial}"
        return ""

    async def open(self, timeout: float) -> None:
        """Waits for the server, which may start later. Raises InstarError if it does not let us in in time."""
        try:
            await self._connect(timeout)
        except OUTAGE_ERRORS as error:
            raise InstarError(self._describe_outage(self._last_error or error)) from None
        self._keeper = asyncio.create_task(self._keep_connected())

    async def subscribe(self, subject: str, on_message: OnMessage) -> None:
        """Subscribes on this client and on all later ones."""
        self._subscriptions.append((subject, on_message))
        if not self.client.is_closed:  # or else its successor is on the way
            await self.client.subscribe(subject, cb=on_message)

    async def close(self) -> None:
        """Closes the connection for good, without waiting long for a server that is down."""
        if keeper := self._keeper:
            self._keeper = None
            keeper.cancel()
            await asyncio.wait([keeper], timeout=_CLOSE_SECONDS)
        await _close(self.client)

    async def _connect(self, timeout: float) -> None:
        """Makes a new client the current one, once it is connected."""
        options = self._address.credentials.options()  # anew each time, since a certificate may have been renewed
        client = Client()
        try:
            async with asyncio.timeout(timeout):
                await client.connect(
                    self._address.url,
                    error_cb=self._on_error,
                    disconnected_cb=self._on_break,
                    max_reconnect_attempts=-1,  # no limit
                    reconnect_time_wait=_RECONNECT_SECONDS,
                    ping_interval=_PING_SECONDS,
                    **options,
                )
                for subject, on_message in self._subscriptions:
                    await client.subscribe(subject, cb=on_message)
        except BaseException:
            await _close(client)
            raise
        self.client = client

    async def _keep_connected(self) -> None:
        last_connected = time.monotonic()
        while self._keeper:  # nats-py can swallow a cancellation
            now = time.monotonic()
            if self.client.is_connected:
                last_connected = now
            may_ask_again = now > self._subscribe_again_at
            if self.client.is_closed or may_ask_again or now > last_connected + _REPLACE_SECONDS:
                await self._replace_client()
                last_connected = time.monotonic()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _replace_client(self) -> None:
        if self.client.is_closed and self.client.last_error:  # nats-py tells no callback of a fatal `-ERR`
            await self._on_error(self.client.last_error)
        await _close(self.client)
        self.breaks += 1
        self._subscribe_again_at = math.inf
        try:
            await self._connect(_REPLACE_SECONDS)
        except TimeoutError:
            pass  # `_on_error` has the cause, and the next check tries again
        except (*OUTAGE_ERRORS, InstarError) as error:  # such as a file of credentials that is being replaced
            await self._on_error(error)

    async def _on_break(self) -> None:
        self.breaks += 1

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        text = describe(error)
        log.info("bus: %s", text)
        if "permissions violation" in text.lower():
            self._denial = str(error).removeprefix("nats: ")
            self._denied_until = time.monotonic() + _DENIAL_SECONDS
            if "for subscription" in text.lower():
                self._subscribe_again_at = min(self._subscribe_again_at, self._denied_until)

    def _describe_outage(self, error: Exception | None) -> str:
        cause = describe(error) if error else "no answer yet"
        if isinstance(error, ConnectionResetError | BrokenPipeError):  # a reset can overtake a refusal
            cause += ". Authorization may have failed"
        url_without_password = self._address.url.rpartition("@")[2]
        return f"cannot connect to the bus at {url_without_password}: {cause}"


async def _close(client: Client) -> None:
    with contextlib.suppress(*OUTAGE_ERRORS):
        await asyncio.wait_for(client.close(), _CLOSE_SECONDS)
