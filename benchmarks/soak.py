"""Harms a run on a tiny model at random for half an hour, and then audits it: python benchmarks/soak.py [MINUTES]

However short the time, each kind of fault comes at least once.
"""

import collections
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in ("tests/support", "tests/faults"))
from live import LiveRun, audit, write_project
from tiny import saved, tiny_model

KILLS = ("engine-0", "router-0", "agent-pool-0", "broadcaster", "trainer", "bus")
FAULTS = [
    *((name, "kill") for name in KILLS),
    *(("engine-0", how) for how in ("mid-push", "stop")),
    *(("trainer", how) for how in ("mid-save", "hang", "cut-records", "cut-checkpoint")),
    *(("bus", how) for how in ("empty-store", "-ERR")),
]
CALM_SHARE = 0.15  # of the time, at the end. Only a process that lives long can show a leak.


def usage(run: LiveRun) -> dict[str, tuple[float, int]]:
    processes = {name: psutil.Process(beat.pid) for name, beat in run.beats().items()}
    processes["bus"], processes["launcher"] = psutil.Process(run.pid("bus")), psutil.Process(run.launcher.pid)
    return {name: (p.memory_info().rss / 2**20, p.num_fds()) for name, p in sorted(processes.items())}


def main(minutes: float) -> None:
    project, rng = Path(tempfile.mkdtemp(prefix="instar-soak-")), random.Random(0)
    write_project(project, saved(tiny_model(), project / "model"))
    run = LiveRun(project, "bus.retention_gb=0.002", "train.stall_timeout=20")
    recoveries = collections.defaultdict(list)
    try:
        run.advance(20)
        first, started, deck = usage(run), time.monotonic(), []
        while deck or time.monotonic() < started + 60 * minutes * (1 - CALM_SHARE):  # each kind equally often
            deck = deck or rng.sample(FAULTS, len(FAULTS))
            recoveries[fault := deck.pop()].append(run.harm(*fault))
            print(*fault, f"{recoveries[fault][-1]:.1f} s", flush=True)
            time.sleep(rng.uniform(0, 3))
        run.advance(20)
        calm, calm_step = usage(run), len(run.steps())
        time.sleep(60 * minutes * CALM_SHARE)
        last, last_step = usage(run), len(run.steps())
        run.finish()
    finally:
        run.end()
    print(f"\n{sum(map(len, recoveries.values()))} faults; {audit(project)} steps pass the audit, in {project}")
    for (name, how), seconds in sorted(recoveries.items()):
        median, worst = statistics.median(seconds), max(seconds)
        print(f"{name:13} {how:14} {len(seconds):2} times, median {median:4.1f} s, worst {worst:4.1f} s")
    print(f"\nMiB and open files at the start, after the faults, and {last_step - calm_step} steps later")
    for name in last:
        print(f"{name:13}", *(f"{figures[name][0]:6.0f} {figures[name][1]:3}" for figures in (first, calm, last)))


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 30)
