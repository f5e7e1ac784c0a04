"""Harms runs on a tiny model at random, and then audits them: python benchmarks/soak.py [MINUTES] [--faults N]

Each kind of fault comes equally often. A run mostly waits for its timeouts, so several side by side (--runs) get
through more faults. Only a single run gives true recovery times.
"""

import argparse
import collections
import itertools
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in ("tests/support", "tests/faults"))
import ledger
from live import LiveRun, audit, write_project
from tiny import saved, tiny_model

KILLS = ("engine-0", "router-0", "agent-pool-0", "worker", "broadcaster", "trainer", "bus")
FAULTS = [
    *((name, "kill") for name in KILLS),
    *(("engine-0", how) for how in ("mid-push", "stop")),
    *(("trainer", how) for how in ("mid-save", "hang", "cut-records", "cut-checkpoint")),
    *(("bus", how) for how in ("empty-store", "-ERR")),
]
CALM_SECONDS = 240  # at the end. Only a process that lives long can show a leak.

Usage = dict[str, tuple[float, int]]


@dataclass
class Soaked:
    recoveries: list[tuple[tuple[str, str], float]]  # each fault, with its seconds
    steps: int
    ledger: ledger.Audit
    usages: list[Usage]  # at the start, after the faults, and at the end
    calm_steps: int


def usage(run: LiveRun) -> Usage:
    processes = {name: psutil.Process(beat.pid) for name, beat in run.beats().items()}
    processes["bus"], processes["launcher"] = psutil.Process(run.pid("bus")), psutil.Process(run.launcher.pid)
    return {name: (p.memory_info().rss / 2**20, p.num_fds()) for name, p in sorted(processes.items())}


def rounds_left(minutes: float, faults: int) -> Callable[[], bool]:
    """A function that says whether a run should deal every kind of fault once more. All runs share it."""
    deadline = time.monotonic() + 60 * minutes
    dealt = itertools.count(step=len(FAULTS))
    return lambda: next(dealt) < faults if faults else time.monotonic() < deadline


def soak(project: Path, seed: int, goes_on: Callable[[], bool]) -> Soaked:
    """Raises AssertionError if the run fails, or fails an audit. Its folder is then kept."""
    rng = random.Random(seed)
    run = LiveRun(project, "bus.retention_gb=0.002", "train.stall_timeout=20")
    recoveries = []
    try:
        run.advance(10)
        usages = [usage(run)]
        while goes_on():
            for fault in rng.sample(FAULTS, len(FAULTS)):
                ledger.note_fault(project, "/".join(fault))
                recoveries.append((fault, run.harm(*fault)))
                print(f"{project.name}, fault {len(recoveries)}:", *fault, f"{recoveries[-1][1]:.1f} s", flush=True)
                time.sleep(rng.uniform(0, 3))
        run.advance(10)
        usages.append(usage(run))
        calm_step = len(run.steps())
        time.sleep(min(CALM_SECONDS, 3 * len(recoveries)))
        usages.append(usage(run))
        calm_steps = len(run.steps()) - calm_step
        run.finish()
    finally:
        run.end()
    soaked = Soaked(recoveries, audit(project), ledger.audit(project, rolls_back=True), usages, calm_steps)
    shutil.rmtree(project)
    return soaked


def report(runs: list[Soaked]) -> None:
    recoveries = collections.defaultdict(list)
    for fault, seconds in (recovery for run in runs for recovery in run.recoveries):
        recoveries[fault].append(seconds)
    print(f"\n{sum(map(len, recoveries.values()))} faults; {sum(run.steps for run in runs)} steps pass the audit")
    audits = [run.ledger for run in runs]
    resampled = sum((each.resampled_tokens for each in audits), collections.Counter())
    for (name, how), seconds in sorted(recoveries.items()):
        times = f"{len(seconds):2} times, median {statistics.median(seconds):4.1f} s, worst {max(seconds):4.1f} s"
        print(f"{name:13} {how:14} {times}, {resampled[f'{name}/{how}'] / len(seconds):4.0f} tokens sampled again")

    sampled = sum(each.sampled_tokens for each in audits)
    thrown_away = {
        "in replies under way": resampled.total(),
        "in episodes that started over": sum(each.abandoned_tokens for each in audits),
        "as too old to train": sum(each.stale_tokens for each in audits),
    }
    # The other audit has shown that no trainer lost a task, so the rest belonged to a trainer that ended.
    untrained = sampled - sum(each.trained_tokens for each in audits)
    thrown_away["by a trainer's rollback or at the run's end"] = untrained - sum(thrown_away.values())
    print(f"\nOf {sampled:,} sampled tokens, these were thrown away:")
    for cause, tokens in thrown_away.items():
        print(f"{tokens / sampled:7.2%} {cause}")
    effects, repeated = sum(each.effects for each in audits), sum(each.repeated_effects for each in audits)
    print(f"Of {effects:,} side effects, {repeated} were under way at a fault and ran again")

    print(f"\nThe first run's MiB and open files at the start, after the faults, and {runs[0].calm_steps} steps later")
    for name in runs[0].usages[-1]:
        print(f"{name:13}", *(f"{figures[name][0]:6.0f} {figures[name][1]:3}" for figures in runs[0].usages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float, nargs="?", default=25, help="of faults")
    parser.add_argument("--faults", type=int, default=0, help="go on until this many are dealt, however long it takes")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    arguments = parser.parse_args()
    goes_on = rounds_left(arguments.minutes, arguments.faults)
    with ThreadPoolExecutor(arguments.runs) as threads:
        soaks = []
        for seed in range(arguments.seed, arguments.seed + arguments.runs):
            project = Path(tempfile.mkdtemp(prefix=f"instar-soak-{seed}-"))
            write_project(project, saved(tiny_model(), project / "model"))
            ledger.add_to(project)
            soaks.append(threads.submit(soak, project, seed, goes_on))
            soaks[-1].add_done_callback(lambda done: done.exception() and print(repr(done.exception()), flush=True))
    passed = [each.result() for each in soaks if not each.exception()]
    if passed:
        report(passed)
    if len(passed) < len(soaks):
        sys.exit(f"{len(soaks) - len(passed)} of {len(soaks)} runs FAILED, and are left out above")


if __name__ == "__main__":
    main()
