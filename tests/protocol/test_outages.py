"""Faults of the server, each against a real one. The bus comes back by itself, and until then no service is healthy."""

import asyncio
import contextlib

import aiohttp
import pytest

from instar_protocol import actor as actor_module
from instar_protocol import bus as bus_module
from instar_protocol.access import BusAddress, Credentials
from instar_protocol.actor import Actor, Placement
from instar_protocol.bus import Bus
from instar_protocol.messages import Cancel, Done, Failure
from instar_services.launch.processes import Children
from own_server import OwnServer, change_token, changed_settings

PATIENCE = 40  # seconds


@pytest.fixture
def server(tmp_path):
    with Children(tmp_path) as children:
        yield OwnServer(tmp_path / 'a "b\u00fcs" of \\ $HOME', children)


@pytest.fixture
def address(server):
    return server.address


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not await condition():
            await asyncio.sleep(0.05)


async def read(reader):
    return await asyncio.wait_for(anext(reader), PATIENCE)


class Echo(Actor):
    role = "router"

    async def answer(self, request):
        return request


@contextlib.asynccontextmanager
async def echo_service(address):
    """Yields the actor, and a function that tells whether its two probes and its gauge have the given values."""
    echo = Echo(Placement(address, "echo"))
    life = asyncio.create_task(echo.run())
    async with asyncio.timeout(PATIENCE):
        while echo.state != "up":
            await asyncio.sleep(0.02)
    url = echo._metrics_url.removesuffix("/metrics")
    async with aiohttp.ClientSession() as http:

        async def shows(health, readiness, gauge, cause=""):
            healthz = await http.get(f"{url}/healthz")
            readyz = await http.get(f"{url}/readyz")
            found = (healthz.status, readyz.status, echo.registry.get_sample_value("instar_problem"))
            return found == (health, readiness, gauge) and cause in (await healthz.text()).lower()

        try:
            yield echo, shows
        finally:
            life.cancel()
            await asyncio.wait([life])


async def answers(bus):
    with contextlib.suppress(ConnectionError):
        return await bus.request("echo", Cancel("hello"), Cancel, timeout=1)


async def test_after_an_err_line_mail_and_streams_work_again(server, bus, address):
    async with echo_service(address):
        reader = bus.consume("tasks", "pools")
        await bus.append("tasks", Cancel("before"), "1")
        _, delivery = await read(reader)
        await asyncio.to_thread(change_token, server.folder, server.log)
        await until(lambda: answers(bus))
        await delivery.ack()
        await bus.append("tasks", Cancel("after"), "2")
        assert (await read(reader))[0] == Cancel("after")
        assert (await bus.jetstream.stream_info(bus.subjects.store("tasks"))).state.messages == 1


async def test_a_service_that_the_bus_keeps_out_is_not_healthy(server, address, monkeypatch, caplog):
    monkeypatch.setattr(actor_module, "_BUS_PATIENCE_SECONDS", 2, raising=False)
    async with echo_service(address) as (_, shows):
        with changed_settings(server.folder, server.log, 'token: "', 'token: "other'):
            await until(lambda: shows(503, 503, 1, "authorization"))
        await until(lambda: shows(200, 200, 0))
    assert caplog.text.count("echo has been without a working bus") == 1


async def test_a_services_own_problem_fails_its_probes_at_once(address):
    async with echo_service(address) as (echo, shows):
        assert await shows(200, 200, 0)
        echo.problem = "the loop hangs"
        assert await shows(503, 503, 1, "the loop hangs")


async def test_a_subscription_that_was_denied_for_a_while_is_made_again(server, address, monkeypatch):
    monkeypatch.setattr(actor_module, "_BUS_PATIENCE_SECONDS", 1, raising=False)
    as_user = BusAddress(address.url, address.run, Credentials(user="me", password="hush"))
    allowed = "users: [{ user: me, password: hush }]"
    denied = 'users: [{ user: me, password: hush, permissions: { subscribe: { deny: "instar.*.to.*" } } }]'
    settings = server.folder / "server.conf"
    settings.write_text(settings.read_text().replace(f'token: "{address.credentials.token}"', allowed))
    server.restart()
    await (bus := Bus(as_user)).connect()
    async with echo_service(as_user) as (_, shows):
        with changed_settings(server.folder, server.log, allowed, denied):
            await until(lambda: shows(503, 503, 1, "denies access"))
        await until(lambda: answers(bus))
        await until(lambda: shows(200, 200, 0))
    await bus.close()


async def test_a_reader_and_a_writer_each_restore_an_empty_store(server, bus):
    reader = bus.consume("tasks", "pools")
    await bus.append("tasks", Cancel("lost"), "1")
    await read(reader)
    reading = asyncio.ensure_future(read(reader))
    server.restart(empty=True)

    async def has_consumer():
        with contextlib.suppress(Exception):
            return await bus.jetstream.consumer_info(bus.subjects.store("tasks"), "pools")

    await until(has_consumer)
    await bus.append("tasks", Cancel("new"), "2")
    assert (await reading)[0] == Cancel("new")

    server.restart(empty=True)
    await asyncio.wait_for(bus.append("policy", Done(), "3"), PATIENCE)
    assert await bus.last("policy") == Done()


async def test_an_ack_from_before_an_empty_store_leaves_the_new_task_of_that_number_alone(server, bus):
    reader = bus.consume("tasks", "pools")
    await bus.append("tasks", Cancel("old"), "1")
    _, old = await read(reader)
    server.restart(empty=True)
    await bus.append("tasks", Cancel("new"), "2")
    _, new = await read(reader)
    await old.ack()
    await new.give_back()
    assert (await read(reader))[0] == Cancel("new")


async def test_a_large_message_is_whole_though_the_store_is_lost_in_mid_write(server, bus, monkeypatch):
    monkeypatch.setattr(bus_module, "TIMEOUT", 3)
    message = Failure("x" * 2**21)
    pack = bus._pack

    async def pack_and_lose_the_store(*arguments):
        data = await pack(*arguments)
        bus._pack = pack
        server.restart(empty=True)
        return data

    bus._pack = pack_and_lose_the_store
    await asyncio.wait_for(bus.append("trajectories", message, "1"), PATIENCE)
    assert await bus.last("trajectories") == message


@pytest.mark.parametrize("made_by_the_last_release", [False, True])
async def test_the_server_drops_a_repeat_for_as_long_as_a_write_is_retried(address, made_by_the_last_release):
    await (bus := Bus(address)).connect()
    names = bus.subjects
    if made_by_the_last_release:
        await bus.jetstream.add_stream(name=names.store("trajectories"), subjects=[names.stream("trajectories")])
        await bus.append("trajectories", Done(), "kept")
    await bus.declare()
    for stream in ("tasks", "trajectories", "policy"):
        config = (await bus.jetstream.stream_info(names.store(stream))).config
        assert config.duplicate_window > bus_module.OUTAGE_SECONDS + bus_module.TIMEOUT
    assert await bus.last("trajectories") == (Done() if made_by_the_last_release else None)
    await bus.close()
