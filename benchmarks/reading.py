"""Exports and reports of 10,000 and 100,000 episodes, and a run's start on a million prompts."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from instar_protocol.messages import Episode, Group, Prompt, Turn

sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in ("tests/support", "tests/faults"))
from live import INSTAR, LiveRun, write_project
from recordings import record, step
from tiny import VOCABULARY, saved, segment, tiny_model

CONTEXT, REPLY, SAMPLES, GROUPS = 128, 384, 8, 10
# The peak of a process that we fork would start at our own.
PEAK = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"


def write_run(folder: Path, episodes: int) -> None:
    """Of random tokens, which compress worst."""
    rng, mask = np.random.default_rng(0), np.arange(CONTEXT + REPLY) >= CONTEXT

    def episode(name: str) -> Episode:
        tokens = segment(rng.integers(3, VOCABULARY, len(mask)), mask, -rng.exponential(size=len(mask)))
        return Episode(name, rng.random(), 0.0, "done", [tokens], [Turn(0, CONTEXT, len(mask), "length", None)])

    for number in range(1, episodes // SAMPLES // GROUPS + 1):
        tasks = [f"t{number}-{n}" for n in range(GROUPS)]
        groups = [Group(t, "train", Prompt(t), [episode(f"{t}-{n}") for n in range(SAMPLES)]) for t in tasks]
        record(folder, *groups, step(number, *tasks))


def measure(*arguments: str | Path) -> str:
    started = time.monotonic()
    output = subprocess.check_output([sys.executable, "-c", PEAK, *INSTAR, *arguments], text=True)
    return f"{time.monotonic() - started:6.1f} s {int(output.split()[-1]) / 1024:5.0f} MiB"


def first_step(project: Path, rows: int, name: str) -> float:
    project.mkdir()
    write_project(project, saved(tiny_model(), project / "model"), rows)
    (project / "data.csv").write_text("prompt,label\n" + "".join(f"is {n},{n}\n" for n in range(rows)))
    run = LiveRun(project, f"data.train={project / name}")
    try:
        return run.advance(1)
    finally:
        run.end()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.chdir(scratch)
        for count in (10_000, 100_000):
            write_run(folder := Path(f"run-{count}"), count)
            for command, out, *flags in map(
                str.split, ["export a.parquet", "export b.parquet --text", "export a.jsonl", "report a.html"]
            ):
                figures = measure(command, folder, "--out", out, *flags)
                print(f"{count:7} episodes, {out:9} {' '.join(flags):6} {figures} {os.stat(out).st_size / 1e6:7.1f} MB")
        for rows, name in [(100, "data.jsonl"), (10**6, "data.jsonl"), (10**6, "data.csv")]:
            seconds = first_step(Path(f"{rows}-{name}").resolve(), rows, name)
            print(f"{rows:7} prompts in {name}: the first step ends after {seconds:.1f} s")
