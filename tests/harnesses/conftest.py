"""These tests run other people's programs, so they need `make test-harnesses` and its network namespace."""

from pathlib import Path

import pytest

from daemons import require_isolation
from harness_episodes import FILES
from instar.agents.chat import notices


def unroutable_packets():
    """Returns how often this namespace's processes have tried an address beyond it, such as a name server's."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


@pytest.fixture(autouse=True)
def page(tmp_path, monkeypatch):
    """Saves the page's files in the working folder. Afterwards, checks that no harness has tried to call home."""
    require_isolation()
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(notices, "_given", set())
    monkeypatch.setenv("MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT", "1")  # as the page advises
    before = unroutable_packets()
    yield
    assert unroutable_packets() == before
