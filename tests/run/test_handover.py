"""How the trainer service's settings reach a loop's `instar.connect()`, and nothing else."""

import os
import subprocess
import sys

import pytest

import instar
from instar.run import handover


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    monkeypatch.setenv(handover.VARIABLE, "")


@pytest.mark.parametrize("in_memory", [True, False])
def test_arguments_come_back_exactly_and_as_often_as_asked(monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    assert handover.handed_over_arguments() == {}
    arguments = {"config": {"train": {"ratio_bounds": (0.5, float("inf")), "long": "x" * 2**20}}}
    handover.hand_over(arguments)
    assert handover.handed_over_arguments() == handover.handed_over_arguments() == arguments


def test_a_program_that_the_loop_starts_gets_neither_the_settings_nor_the_secret():
    handover.hand_over({"credentials": {"token": "a-made-up-secret"}})
    assert not any("a-made-up-secret" in value for value in os.environ.values())
    program = "from instar.run.handover import handed_over_arguments; print(handed_over_arguments())"
    output = subprocess.check_output([sys.executable, "-c", program], close_fds=False, text=True)
    assert output == "{}\n"


def test_another_file_under_the_same_descriptor_is_not_read(tmp_path):
    handover.hand_over({"seed": 1})
    descriptor, _ = os.environ[handover.VARIABLE].split(":")
    with open(tmp_path / "other", "w") as other:
        os.dup2(other.fileno(), int(descriptor))
    assert handover.handed_over_arguments() == {}
    os.close(int(descriptor))


def test_connect_prefers_its_arguments_to_the_handed_over_and_those_to_the_environment(address, tmp_path, monkeypatch):
    monkeypatch.setenv("INSTAR_RUN_DIR", str(tmp_path / "environment"))
    handover.hand_over(
        {
            "bus_url": address.url,
            "name": address.run,
            "credentials": vars(address.credentials),
            "dir": str(tmp_path / "handed over"),
            "config": {"train": {"lr": 0.5}},
        }
    )
    with instar.connect() as run:
        assert run.dir.name == "handed over" and run.config.train.lr == 0.5
    with instar.connect(dir=tmp_path / "argument") as run:
        assert run.dir.name == "argument" and run.config.train.lr == 0.5
