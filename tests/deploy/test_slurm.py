"""The shipped scripts on a real Slurm of two nodes."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from cluster import wait_until
from daemons import Daemons, run, succeeds
from live import INSTAR, audit, recorded_steps, total, write_project

SCRIPTS = Path(__file__).parents[2] / "slurm"
SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MpiDefault=none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=n[1-3] NodeHostname=localhost Port=[17001-17003] CPUs=2 RealMemory=4000
PartitionName=all Nodes=ALL Default=YES
"""
# In place of a container, which passes on a signal that Slurm has already sent to all.
WRAPPER = """
import signal, subprocess, sys, time
child = subprocess.Popen(sys.argv[1:])
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.02), child.terminate()))
sys.exit(child.wait())
"""


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes(os.urandom(64))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with Daemons(folder) as daemons:
        files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
        daemons.start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        daemons.start("slurmctld", "slurmctld", "-D")
        for node in ("n1", "n2", "n3"):
            daemons.start(node, "slurmd", "-D", "-N", node)
        wait_until(lambda: succeeds("sinfo") and run("sinfo", "-h", "-o", "%D %T").strip() == "3 idle")
        yield
        run("scancel", "--user=root")


def submit(script, *arguments):
    """The script as it is, but for its GPUs, which this Slurm cannot have."""
    text = re.sub(r"#SBATCH --gpus-per-node=8\n", "", (SCRIPTS / script).read_text())
    return run("sbatch", "--parsable", "/dev/stdin", *arguments, input=text).strip()


def field(job, name):
    return re.search(rf"\b{name}=(\S+)", run("scontrol", "show", "job", job))[1]


def test_a_job_takes_in_an_engine_and_resumes_after_its_requeue(slurm, tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("wrapper.py").write_text(WRAPPER)
    monkeypatch.setenv("INSTAR_WRAPPER", "env WRAPPED=yes python wrapper.py")
    write_project(tmp_path, model_folder)
    job, folder = submit("train.sbatch", "run.toml", "train.checkpoint_every=1000"), tmp_path / "run"

    def said():
        return Path(f"slurm-{job}.out").read_text()

    def until(condition):
        wait_until(lambda: condition() or field(job, "JobState") == "FAILED", 200)
        assert condition(), said()

    until(lambda: len(recorded_steps(folder)) >= 2)
    extra = submit("engines.sbatch", "run")
    until(lambda: "engine-node2-0 joins" in said())
    until(lambda: total(folder, "engine-node2-0", "generated_tokens_total") > 1000)
    services = json.loads(run(*INSTAR, "status", folder, "--json"))
    places = {service["id"]: psutil.Process(service["pid"]).environ() for service in services}
    assert [places[name]["SLURMD_NODENAME"] for name in ("trainer", "engine-0", "engine-node2-0")] == ["n1", "n2", "n3"]
    assert all(environment["WRAPPED"] == "yes" for environment in places.values())

    run("scancel", extra)
    until(lambda: "engine-node2-0 leaves" in said())
    before = len(recorded_steps(folder))
    until(lambda: len(recorded_steps(folder)) > before + 2)

    run("scontrol", "update", f"JobId={job}", "TimeLimit=10")  # so Slurm itself sends the script's signal
    until(lambda: field(job, "JobState") == "PENDING")
    done = len(recorded_steps(folder))
    assert [path.name for path in (folder / "checkpoints").iterdir()] == [f"step-{done}"]
    Path("run.toml").write_text(Path("run.toml").read_text().replace("steps = 100000", f"steps = {done + 4}"))
    run("scontrol", "update", f"JobId={job}", "TimeLimit=240", "StartTime=now+5")  # any sooner, and a node refuses
    until(lambda: field(job, "JobState") == "COMPLETED")
    assert field(job, "Restarts") == "1" and f"going on from step {done} of {done}" in said()
    assert audit(tmp_path) == done + 4 and (folder / "final" / "config.json").exists()


def test_a_mistake_ends_the_job_on_all_nodes(slurm, tmp_path, model_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_project(tmp_path, model_folder)
    job = submit("train.sbatch", "run.toml", "data.train=absent.jsonl")
    wait_until(lambda: field(job, "JobState") == "FAILED")
    assert "absent.jsonl" in Path(f"slurm-{job}.out").read_text()
    result = subprocess.run([*INSTAR, "run", "run.toml", "--slurm"], capture_output=True, text=True, timeout=60)
    assert "needs `srun" in result.stderr
