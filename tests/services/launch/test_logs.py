"""What a service's process writes stays text, whoever writes it."""

import os
import subprocess
import sys

import pytest

from instar_services.launch import logs

# The real `instar serve`, around a router that does nothing but run the statement in STATEMENT.
SERVICE = r"""
import logging, os, sys, threading, warnings
from instar_services import cli
from instar_services.router.service import Router

TEXT = "before\x1b]0;title\x07\x9b2J\r\u202e\u2028\ud800after"

def fail():
    raise ValueError(TEXT)

Router.main = lambda _: exec(os.environ["STATEMENT"])
cli.main()
"""
ESCAPED = r"before\x1b]0;title\x07\x9b2J\r\u202e\u2028\ud800after"


def output_of(statement, folder):
    (folder / "run.toml").write_text("model.name = 'm'\nagent.path = 'a.py'\ndata.train = 'd.csv'\n")
    command = [sys.executable, "-c", SERVICE, "serve", "router", "run.toml", "bus.url=nats://127.0.0.1:1"]
    environment = os.environ | {"STATEMENT": statement}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=100)
    return (result.stdout + result.stderr).decode()


@pytest.mark.parametrize(
    "statement",
    [
        "fail()",
        "thread = threading.Thread(target=fail); thread.start(); thread.join()",
        "logging.getLogger('a.library').error(TEXT)",
        "warnings.warn(TEXT)",
        "print(TEXT); sys.stdout.writelines([TEXT])",
    ],
)
def test_control_characters_reach_a_log_as_text(tmp_path, statement):
    output = output_of(statement, tmp_path)
    assert ESCAPED in output and output.replace("\n", "").isprintable()


def test_the_launcher_reads_such_a_warning_back_whole(tmp_path):
    output = output_of("logging.getLogger('instar.run').warning(TEXT)", tmp_path)
    assert logs.warnings(output.splitlines()) == [ESCAPED]
