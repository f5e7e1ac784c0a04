"""The launcher's parts that need no run."""

import io
import logging
import os
import subprocess

import pytest
from rich.console import Console

from instar import InstarError
from instar.records import run_files
from instar_protocol.messages import StepEvent
from instar_services.launch import logs, nats_server
from instar_services.launch.display import Display

STEP = {"step": 2, "reward": 0.25, "seconds": 30, "tokens_per_second": 1234.5, "lag": 1}


def shown(terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=100, markup=False, _environ={})
    with Display(10, console) as display:
        display.show_metrics(STEP)
        display.say("[red]\x1b]0;title\x07")
    return console.file.getvalue()


def test_progress_is_plain_lines_off_a_terminal_and_live_on_one():
    summary = "step 2/10  reward 0.250  1,234 tokens/s  lag 1.0  0:04:00 left"
    assert shown(terminal=False) == f"{summary}\n[red]\\x1b]0;title\\x07\n"
    live = shown(terminal=True)
    assert summary in live and "\x1b[2K" in live and "\x1b]0" not in live


def test_warnings_are_read_back_from_a_log_whole():
    formatter = logs._Formatter(logs.FORMAT)
    entries = [("instar.run", logging.WARNING, "two\nlines"), ("instar.run", logging.INFO, "quiet\ntoo")]
    text = "\n".join(formatter.format(logging.LogRecord(n, level, "", 0, m, (), None)) for n, level, m in entries)
    assert logs.warnings(text.splitlines()) == ["two\nlines"]


def test_a_reader_stops_before_a_message_that_is_half_written(tmp_path):
    for step in (1, 2):
        run_files.append_message(tmp_path, StepEvent(step, step, [], {}, {}))
    os.truncate(tmp_path / run_files.TRAJECTORIES, (tmp_path / run_files.TRAJECTORIES).stat().st_size - 3)
    assert [event.step for event in run_files.read_messages(tmp_path)] == [1]


@pytest.fixture
def no_server(tmp_path, monkeypatch):
    monkeypatch.setattr(nats_server, "SYSTEM_FOLDERS", [])
    monkeypatch.delenv("INSTAR_NATS_SERVER", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.skipif(not os.path.exists("/etc/debian_version") and not os.environ.get("CI"), reason="needs apt")
def test_a_missing_server_is_fetched_once_with_a_word_about_it(no_server, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    said = []
    first, second = (nats_server.find_server(None, said.append) for _ in range(2))
    assert first == second == tmp_path / "cache" / "instar" / "nats-server" and len(said) == 1
    assert subprocess.run([first, "--version"], capture_output=True, text=True).stdout.startswith("nats-server")


def test_where_no_server_can_be_fetched_the_install_command_is_named(no_server, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(nats_server.platform, "system", lambda: "Darwin")
    with pytest.raises(InstarError, match="brew install nats-server"):
        nats_server.find_server(None, print)
    with pytest.raises(InstarError, match="not a program"):
        nats_server.find_server(str(tmp_path / "absent"), print)
