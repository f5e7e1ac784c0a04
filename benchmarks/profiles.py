"""Profiles Instar's side of the benchmarks, and writes a summary of each into benchmarks/profiles/.

Profiling slows a program, so these runs are apart from the timed ones. An update is profiled by torch's operators, and
the rest with py-spy. A sample counts for the innermost of Instar's functions in its stack, and for the frame that was
running. py-spy stops no process and drops a sample whose stack changes, so short Python calls get too small a share.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from common import ADDITION, ROOT, restart_tuned

FOLDER = Path(__file__).with_name("profiles")
SAMPLES_PER_SECOND = 25
SMALLEST_PROCESS = 0.05  # as a share of all samples
SMALLEST_LINE = 0.01  # as a share of its process's
UPDATES = {
    "tools": ["benchmarks/tools_vs_plain.py", "--steps", "1", "--plain-steps", "0"],
    "long_episodes": ["benchmarks/long_episodes.py", "--way", "One tree", os.devnull],
}
COMMANDS = {
    "addition": ["-m", "instar_services", "run", ADDITION, "data.eval=", "train.steps=12", "run.dir={scratch}/run"],
    "engine": ["benchmarks/engine_vs_peers.py", "0"],
    "push": ["benchmarks/push.py"],
    "rank_0": ["benchmarks/rank_0.py", "--only", json.dumps({"prompt_tokens": 2000, "shares": True, "ranks": 2})],
}


def record(name: str) -> list[str]:
    """Returns py-spy's lines, each a stack and its count."""
    with tempfile.TemporaryDirectory() as scratch:
        samples = Path(scratch, "samples")
        arguments = [str(word).replace("{scratch}", scratch) for word in COMMANDS[name]]
        sampler = [Path(sys.executable).with_name("py-spy"), "record", "--subprocesses", "--nonblocking"]
        sampler += ["--rate", str(SAMPLES_PER_SECOND), "--format", "raw", "--function", "--output", samples]
        # py-spy does not pass on its command's exit status.
        script = f"{shlex.join([sys.executable, *arguments])} && touch {shlex.quote(scratch)}/done"
        subprocess.run([*sampler, "--", "sh", "-c", script], cwd=ROOT, stdout=subprocess.DEVNULL, timeout=1800)
        if not Path(scratch, "done").exists():
            sys.exit(f"the benchmark {name} failed")
        return samples.read_text().splitlines()


def place_of(frames: list[str]) -> str:
    if any("<frozen importlib" in frame for frame in frames):
        return "imports"
    frames = [re.sub(r":\d+\)$", ")", frame) for frame in frames]
    ours = [frame for frame in frames if "(instar" in frame]
    return " > ".join(dict.fromkeys([*ours[-1:], frames[-1]]))


def summarize(lines: list[str]) -> str:
    processes = defaultdict(Counter)
    for line in lines:
        stack, count = line.rsplit(" ", 1)
        number, frames = re.fullmatch(r'.*process (\d+):".*";?(.*)', stack).groups()
        if frames:
            processes[number][place_of(frames.split(";"))] += int(count)

    total = sum(places.total() for places in processes.values())
    text = ""
    for places in sorted(processes.values(), key=Counter.total, reverse=True):
        own = places.total()
        if own >= SMALLEST_PROCESS * total:
            text += f"A process with {own / total:.0%} of the samples, {own / SAMPLES_PER_SECOND:.0f} s\n"
            shares = [(place, count / own) for place, count in places.most_common()]
            text += "".join(f"{share:6.1%}  {place}\n" for place, share in shares if share >= SMALLEST_LINE)
            text += "\n"
    return text.rstrip() + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=UPDATES | COMMANDS)
    arguments = parser.parse_args()
    restart_tuned()
    FOLDER.mkdir(exist_ok=True)
    for name in [arguments.only] if arguments.only else UPDATES | COMMANDS:
        path = FOLDER / f"{name}.txt"
        if name in UPDATES:
            environment = os.environ | {"PROFILE_FILE": str(path)}
            subprocess.check_output([sys.executable, *UPDATES[name]], cwd=ROOT, env=environment, timeout=1800)
        else:
            path.write_text(summarize(record(name)))
        print(f"{name}\n\n{path.read_text()}")


if __name__ == "__main__":
    main()
