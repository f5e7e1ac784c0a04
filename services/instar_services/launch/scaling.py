"""`instar scale`: changes a live run's replicas. Request and answer pass through a file in the run's folder."""

import copy
import json
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from instar.records import run_files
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
_LOCK_FILE = "scale.lock"  # held by the command that waits for its answer
_ANSWER_SECONDS = 60.0
_QUIET_SECONDS = 3.0  # after which the command says what it waits for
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
        for role, count in counts.items():
            if count and not _replicas(services, role):
                reason = "it has no frozen.model" if role == "frozen" and not config.frozen.model else "it needs none"
                raise InstarError(f"the run cannot scale to {role}={count}, since {reason}")
        self._target.check(services)
        if fixed_memory and _engine_share(services) < self._first_share:
            raise InstarError("no GPU is free for another engine; start one elsewhere with `instar serve engine`")
        self._config = config
        self.services = services


def _replicas(services: Sequence[Service], role: str) -> int:
    """Counts the services of a role in `REPLICA_KEYS`, where the frozen model's engines have a role of their own."""
    return sum(role == ("frozen" if service.job == "frozen" else service.role) for service in services)


def warn_of_emptied_roles(before: Sequence[Service], after: Sequence[Service]) -> list[str]:
    """Returns a warning for each role that a change leaves with no replica."""
    return [
        f"warning: with {role}=0 the run stands still, unless such a service joins from elsewhere. "
        f"If that lasts, it ends with an error. To go on, scale to {role}=1"
        for role in REPLICA_KEYS
        if _replicas(before, role) and not _replicas(after, role)
    ]


def _engine_share(services: list[Service]) -> float:
    return vllm_memory_share(services) or 1


def request_scale(folder: Path, counts: Mapping[str, int], say: Callable[[str], object] = print) -> None:
    """Asks the run's launcher for these replicas of each role, and raises InstarError if the launcher refuses.

    The launcher's notes and warnings go to `say`.
    """
    _require_live_run(folder)
    path = folder / _SCALE_FILE
    with run_files.lock(folder / _LOCK_FILE, f"another `instar scale` is waiting for the launcher of {folder}"):
        replace_file(path, json.dumps({"counts": counts}))
        try:
            answer = _wait_for_answer(folder, say)
        finally:
            path.unlink(missing_ok=True)
    if answer["error"]:
        raise InstarError(answer["error"])
    for note in answer.get("notes", []):
        say(note)


def _require_live_run(folder: Path) -> None:
    """A launcher that was killed leaves its bus's address behind. Other machines may not see its lock."""
    bus = find_bus(folder, Credentials())
    if bus.private_host == socket.gethostname() and not run_files.is_locked(folder / run_files.RUN_LOCK):
        raise InstarError(f"no run is live in {folder}")


def _wait_for_answer(folder: Path, say: Callable[[str], object]) -> dict[str, Any]:
    started = time.monotonic()
    has_spoken = False
    while "error" not in (answer := json.loads((folder / _SCALE_FILE).read_text())):
        _require_live_run(folder)
        waited = time.monotonic() - started
        if waited > _ANSWER_SECONDS:
            raise InstarError(f"the launcher of {folder} did not answer in {_ANSWER_SECONDS:g} seconds")
        if waited > _QUIET_SECONDS and not has_spoken:
            has_spoken = True
            say(f"Waiting up to {_ANSWER_SECONDS:g} seconds for the launcher, which may be starting or stopping")
        time.sleep(_POLL_SECONDS)
    return answer


def read_request(folder: Path) -> dict[str, int] | None:
    """Returns the replicas that `request_scale` is waiting for, if it is."""
    try:
        return json.loads((folder / _SCALE_FILE).read_text()).get("counts")
    except OSError:
        return None


def answer_request(folder: Path, error: str | None, notes: Sequence[str] = ()) -> None:
    """Replaces the request with the launcher's answer: the reason for a refusal or None, and lines for the user."""
    replace_file(folder / _SCALE_FILE, json.dumps({"error": error, "notes": notes}))


def discard_request(folder: Path) -> None:
    """Deletes a request that was meant for an earlier launcher."""
    (folder / _SCALE_FILE).unlink(missing_ok=True)
