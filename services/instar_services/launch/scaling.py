"""`instar scale`: changes a live run's replicas. Request and answer pass through a file in the run's folder."""

import copy
import json
import time
from collections.abc import Mapping
from pathlib import Path

from instar.records.run_files import replace_file
from instar_protocol.access import Credentials
from instar_protocol.errors import InstarError
from instar_services.config import Config
from instar_services.config.keys import set_value
from instar_services.launch.machine import Machine
from instar_services.launch.plan import Service, plan_services, usable_nodes, vllm_memory_share
from instar_services.launch.status import find_bus

# The config key that counts each role that can be scaled.
REPLICA_KEYS = {
    "engine": "engine.replicas",
    "frozen": "frozen.replicas",
    "agent-pool": "agent.replicas",
    "router": "router.replicas",
}
MAX_REPLICAS = 1024
_SCALE_FILE = "scale.json"
_ANSWER_SECONDS = 60.0
_POLL_SECONDS = 0.1


class Layout:
    """The services that a run should have on a target: at first the config's, and later as `scale` changes them."""

    def __init__(self, config: Config, job: str, target: Machine) -> None:
        self._config = config
        self._job = job
        self._target = target
        self._nodes = usable_nodes(config, target.nodes)
        self.services = plan_services(config, self._nodes, job)
        target.check(self.services)
        self._first_share = _engine_share(self.services)

    def scale(self, counts: Mapping[str, int], fixed_memory: bool) -> None:
        """Plans for these replicas of each role, or raises InstarError and changes nothing.

        With `fixed_memory`, as under vLLM, running engines cannot give up any of their GPU's memory to a newcomer.
        """
        config = copy.deepcopy(self._config)
        for role, count in counts.items():
            set_value(config, REPLICA_KEYS[role], count)
        services = plan_services(config, self._nodes, self._job, running=self.services)
        self._target.check(services)
        if fixed_memory and _engine_share(services) < self._first_share:
            raise InstarError("no GPU is free for another engine; start one elsewhere with `instar serve engine`")
        self._config = config
        self.services = services


def _engine_share(services: list[Service]) -> float:
    return vllm_memory_share(services) or 1


def request_scale(folder: Path, counts: Mapping[str, int]) -> None:
    """Asks the run's launcher for these replicas of each role, and raises InstarError if the launcher refuses."""
    find_bus(folder, Credentials())  # raises unless the run is live
    path = folder / _SCALE_FILE
    deadline = time.monotonic() + _ANSWER_SECONDS
    replace_file(path, json.dumps({"counts": counts}))
    try:
        while "error" not in (answer := json.loads(path.read_text())):
            if time.monotonic() > deadline:
                raise InstarError(f"the launcher of {folder} did not answer in {_ANSWER_SECONDS:g} seconds")
            time.sleep(_POLL_SECONDS)
    finally:
        path.unlink(missing_ok=True)
    if answer["error"]:
        raise InstarError(answer["error"])


def read_request(folder: Path) -> dict[str, int] | None:
    """Returns the replicas that `request_scale` is waiting for, if it is."""
    try:
        return json.loads((folder / _SCALE_FILE).read_text()).get("counts")
    except OSError:
        return None


def answer_request(folder: Path, error: str | None) -> None:
    """Replaces the request with the launcher's answer: None, or the reason for a refusal."""
    replace_file(folder / _SCALE_FILE, json.dumps({"error": error}))


def discard_request(folder: Path) -> None:
    """Deletes a request that was meant for an earlier launcher."""
    (folder / _SCALE_FILE).unlink(missing_ok=True)
