"""A run on a small disk of its own, which fills while its episodes are too slow to write anything."""

import pytest

from instar_services.launch.logs import NEW_LIFE
from live import AGENT, INSTAR, audit, write_project
from test_crashes import in_namespace

pytestmark = pytest.mark.timeout(900)

# From step 3 on, episodes wait for as long as the file "hold" exists.
SLOW_AGENT = "from pathlib import Path\n" + AGENT.replace(
    "        self.turn += 1\n",
    "        self.turn += 1\n"
    "        while Path('hold').exists() and Path('disk/run/checkpoints/step-3').exists():\n"
    "            Path('holding').touch()\n"
    "            await asyncio.sleep(0.2)\n",
)
START = """
ip link set lo up; cd "$1"; shift; mkdir disk; mount -t tmpfs -o size=40m none disk; touch hold
"$@" run run.toml run.dir=disk/run rollout.ahead=0 train.steps=6 > said 2>&1 &
until [ -e holding ]; do kill -0 $! || exit; sleep 0.2; done
sleep 2; cat /dev/zero > disk/filler; SECONDS=0
until grep -q 'is full' said; do [ $SECONDS -lt 60 ] || exit 1; sleep 0.1; done
"""


def fill_disk(folder, model, then):
    """Returns the script's output, and the launcher's lines but those about its progress."""
    write_project(folder, model)
    (folder / "agent.py").write_text(SLOW_AGENT)
    result = in_namespace("bash", "-c", START + then, "_", folder, *INSTAR)
    said = (folder / "said").read_text()
    assert result.returncode == 0, result.stderr + said
    return result.stdout, [line for line in said.splitlines()[1:] if "tokens/s" not in line]


def test_the_disk_is_named_first_and_soon(tmp_path, model_folder):
    output, said = fill_disk(tmp_path, model_folder, "wait $!; echo $? $SECONDS")
    code, seconds = map(int, output.split())
    assert "disk/run is full" in said[0], said
    assert any(line.startswith("instar: error: the disk of") for line in said), said
    assert code == 1 and seconds < 45


def test_a_disk_that_is_full_for_a_moment_ends_no_run(tmp_path, model_folder):
    _, said = fill_disk(tmp_path, model_folder, "sleep 3; rm disk/filler hold; wait $! && cp -r disk/run run")
    recoveries = sum("has room again" in line for line in said)  # the bus may free a little, and fill it again
    assert recoveries and audit(tmp_path) == 6
    assert (tmp_path / "run/logs/bus.log").read_text().count(NEW_LIFE) == 1 + recoveries
