"""The tool loop with real MCP servers, over stdio and over HTTP on loopback."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import aiohttp
import psutil
import pytest
from aiohttp import web

from chats import chat_format
from instar.agents.tools import mcp_servers
from instar.agents.tools.loading import load_tool_runner
from instar_protocol.errors import InstarError
from manual import ROOT
from tool_episodes import DONE, call, calling, play

COMMAND = [sys.executable, str(ROOT / "tests" / "support" / "mcp_server.py")]


def runner_of(*entries):
    return load_tool_runner(entries, chat_format())


@contextlib.contextmanager
def http_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()], cwd=folder)
    try:
        yield url
    finally:
        process.kill()
        process.wait()


@contextlib.asynccontextmanager
async def front(handle):
    """Yields the URL of a loopback server that gives each request to `handle`."""
    runner = web.ServerRunner(web.Server(handle), shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
    finally:
        await runner.cleanup()


async def forward(request, url):
    headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
    async with aiohttp.request(request.method, url, headers=headers, data=await request.read()) as response:
        kept = {name: response.headers[name] for name in ("Content-Type", "Mcp-Session-Id") if name in response.headers}
        return web.Response(status=response.status, body=await response.read(), headers=kept)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with http_server(tmp_path_factory.mktemp("server")) as url:
        yield url


@pytest.fixture(scope="module")
def over_stdio():
    return runner_of("sample_tools:add", {"command": COMMAND})


@pytest.fixture(scope="module")
def over_http(url):
    return runner_of("sample_tools:add", {"url": url})


@pytest.mark.parametrize("transport", ["over_stdio", "over_http"])
async def test_a_servers_results_and_errors_go_back_to_the_model(transport, request):
    calls = call("mixed"), call("add", a=1, b=2), call("fail"), call("fail", in_protocol=True), call("note", text=[])
    played = await play(request.getfixturevalue(transport), calling(*calls), DONE)
    mixed, added, failed, refused, bad_arguments = played.results
    assert "Keeps a note in memory" in played.engine.prompt(0)
    assert (mixed, added) == ("a text\n[image left out]\na resource\nnote://2", "3")
    assert failed.startswith("Error: ") and failed.endswith("out of paper")
    assert refused == "Error: no such page"
    assert bad_arguments.startswith("Error: ") and "valid string" in bad_arguments
    assert played.counts == (5, 3)


async def test_each_episode_has_its_own_process_and_folder_until_it_ends(over_stdio, monkeypatch):
    monkeypatch.setenv("INSTAR_BUS_TOKEN", "secret")

    async def episode(letter):
        note = calling(call("note", text=letter))
        played = await play(over_stdio, note, note, calling(call("whereabouts")), DONE)
        assert played.results[:2] == [f"{letter} {letter}", f"{2 * letter} {2 * letter}"]
        return json.loads(played.results[2])

    for server in await asyncio.gather(episode("a"), episode("b")):
        assert not psutil.pid_exists(server["pid"])
        assert not Path(server["folder"]).exists()
        assert "INSTAR_BUS_TOKEN" not in server["environment"]
        assert server["environment"]["DO_NOT_TRACK"] == "1"


async def test_an_episode_that_calls_none_of_a_servers_tools_starts_no_process(over_stdio):
    before = set(psutil.Process().children())
    during = set()

    async def last_reply():
        await asyncio.sleep(0.2)
        during.update(psutil.Process().children())
        return DONE

    played = await play(over_stdio, calling(call("add", a=1)), last_reply)
    assert played.results == ["1"]
    assert during <= before


async def test_a_cancelled_episode_ends_its_server(over_stdio, tmp_path):
    sign = tmp_path / "sign"
    playing = asyncio.create_task(play(over_stdio, calling(call("hang", sign=str(sign)))))
    async with asyncio.timeout(120):
        while not sign.exists():
            await asyncio.sleep(0.05)
    playing.cancel()
    await asyncio.wait([playing], timeout=60)
    assert playing.cancelled()
    assert not psutil.pid_exists(int(sign.read_text()))


async def test_a_command_that_crashes_fails_the_episode_with_its_last_words(over_stdio, tmp_path):
    failed = await play(over_stdio, calling(call("hang", sign=str(tmp_path / "sign")), call("crash")), DONE)
    assert failed.error.startswith("the MCP server `")
    assert failed.error.endswith("the disk is on fire")


async def test_a_server_at_a_url_that_is_lost_fails_the_episode(tmp_path):
    with http_server(tmp_path) as url:
        runner = runner_of({"url": url})
        during_a_call = await play(runner, calling(call("crash")), DONE)
        at_the_start = await play(runner, calling(call("mixed")), DONE)
    assert during_a_call.error.startswith(f"the MCP server {url} failed: ")
    assert at_the_start.error.startswith(f"the MCP server {url} failed: ConnectError")


@pytest.mark.parametrize("status", [429, 503])
async def test_an_outage_fails_the_episode_and_is_not_the_models_error(url, status):
    async def refuse_calls(request):
        if b"tools/call" in await request.read():
            return web.Response(status=status)
        return await forward(request, url)

    async with front(refuse_calls) as front_url:
        runner = await asyncio.to_thread(runner_of, {"url": front_url})
        failed = await play(runner, calling(call("mixed")), DONE)
    assert f"failed: HTTP {status}" in failed.error


async def test_a_server_of_the_older_protocol_gives_each_episode_a_session_and_sees_it_end(url):
    calls, ended = [], []

    async def older(request):
        body = await request.read()
        if request.method == "GET" or b"server/discover" in body:
            return web.Response(status=405 if request.method == "GET" else 400)
        if b"tools/call" in body:
            calls.append(request.headers["Mcp-Session-Id"])
        if request.method == "DELETE":
            ended.append(request.headers["Mcp-Session-Id"])
        return await forward(request, url)

    async with front(older) as front_url:
        runner = await asyncio.to_thread(runner_of, {"url": front_url})
        for _ in range(2):
            played = await play(runner, calling(call("mixed"), call("mixed")), DONE)
            assert played.counts == (2, 0)
    assert calls[0] == calls[1] != calls[2] == calls[3]
    assert set(calls) <= set(ended)


async def test_only_the_url_is_contacted(url, monkeypatch):
    strays = []

    async def note_stray(request):
        strays.append(request.url)
        return web.Response(status=404)

    async with front(note_stray) as elsewhere:

        async def redirect(request):
            return web.Response(status=307, headers={"Location": elsewhere})

        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, elsewhere.removesuffix("/mcp"))
        monkeypatch.setenv("no_proxy", "")
        await asyncio.to_thread(runner_of, {"url": url})
        async with front(redirect) as redirecting:
            with pytest.raises(InstarError, match="not followed"):
                await asyncio.to_thread(runner_of, {"url": redirecting})
    assert not strays


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ({}, "either a command or a url"),
        ({"command": ["a"], "url": "http://127.0.0.1"}, "either a command or a url"),
        ({"command": ["/absent/server"]}, "`/absent/server` failed: FileNotFoundError"),
        ({"command": [sys.executable, "absent.py"]}, r"(?s)failed: .*can't open file .*absent\.py"),
        ({"url": "127.0.0.1/mcp"}, "missing an 'http://' or 'https://' protocol"),
    ],
)
def test_a_server_that_cannot_be_reached_is_named(entry, problem):
    with pytest.raises(InstarError, match=problem):
        runner_of(entry)


def test_a_server_that_never_answers_is_named_and_ended(monkeypatch):
    monkeypatch.setattr(mcp_servers, "LIST_SECONDS", 0.5)
    before = set(psutil.Process().children())
    with pytest.raises(InstarError, match=r"did not list its tools within 0\.5 seconds"):
        runner_of({"command": ["sleep", "600"]})
    assert set(psutil.Process().children()) <= before


def test_a_name_that_a_function_and_a_server_share_is_named(url, tmp_path):
    (tmp_path / "tools.py").write_text("def crash() -> str:\n    'Fails.'\n")
    with pytest.raises(InstarError, match=f"two tools called 'crash', from .*tools.py:crash and the MCP server {url}"):
        runner_of(f"{tmp_path}/tools.py:crash", {"url": url})


def test_without_the_sdk_functions_work_and_a_server_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, mcp_servers.__name__)
    with pytest.raises(InstarError, match=r"instar-rl\[mcp\]"):
        runner_of("sample_tools:add", {"command": COMMAND})
