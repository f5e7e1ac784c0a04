import dataclasses
import os
import uuid

import pytest
import torch
from hypothesis import HealthCheck, settings

from cluster import Cluster
from instar_protocol.bus import Bus
from instar_services.launch.nats_server import find_server, start_server
from instar_services.launch.processes import Children
from tiny import saved, tiny_model

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def nats_server(tmp_path_factory):
    """With NATS's own default limit, so that a large message is soon made."""
    folder = tmp_path_factory.mktemp("nats")
    with Children(folder) as children:
        yield start_server(find_server(None, print), folder / "bus", "unused", children, max_payload=2**20)


@pytest.fixture
def address(nats_server):
    """A run of its own on the shared server."""
    return dataclasses.replace(nats_server, run=uuid.uuid4().hex)


@pytest.fixture
async def bus(address):
    connection = Bus(address)
    await connection.connect()
    await connection.declare()
    yield connection
    await connection.close()


@pytest.fixture
def cluster(address, tmp_path):
    services = Cluster(address, tmp_path / "run")
    yield services
    services.close()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return saved(tiny_model(), tmp_path_factory.mktemp("tiny-llama"))
