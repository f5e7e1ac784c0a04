"""A pytest plugin for `make test-gpu`: it ends the run with a report to paste into a bug."""

import collections
import importlib.metadata
import platform
import subprocess
import time

import pytest
import torch

PACKAGES = ["instar-rl", "torch", "transformers", "vllm", "nemo-automodel", "triton", "deep_ep", "transformer_engine"]
STARTED = time.monotonic()
not_run = set()


def pytest_sessionstart():
    if not torch.cuda.is_available():
        pytest.exit(f"make test-gpu needs a GPU, and torch {torch.__version__} finds none", returncode=1)


def pytest_collection_finish(session):
    not_run.update(item.nodeid for item in session.items)


def pytest_runtest_logfinish(nodeid):
    not_run.discard(nodeid)


def output_of(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip() or "unknown"
    except (OSError, subprocess.TimeoutExpired):
        return "unknown"


def version_of(package):
    return next((found.version for found in importlib.metadata.distributions(name=package)), "absent")


def machine():
    gpus = output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.cuda.is_available() else "absent"
    return [
        f"Commit: {output_of('git', 'describe', '--always', '--dirty')}",
        *(f"GPUs: {count} x {gpu}" for gpu, count in collections.Counter(gpus.splitlines()).items()),
        f"Python {platform.python_version()}, CUDA {torch.version.cuda}, NCCL {nccl}",
        ", ".join(f"{package} {version_of(package)}" for package in PACKAGES),
    ]


def cause(report):
    if report.skipped:
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]).partition("\n")[0][:300]


def results(stats):
    by_file, details = collections.defaultdict(collections.Counter), []
    for outcome in ("passed", "failed", "error", "skipped"):
        for report in stats.get(outcome, []):
            by_file[report.nodeid.partition("::")[0]][outcome] += 1
            if outcome != "passed":
                details.append(f"{outcome.upper()} {report.nodeid}: {cause(report)}")
    for test in not_run:  # the time ran out, or someone interrupted
        by_file[test.partition("::")[0]]["NOT RUN"] += 1
    counts = [f"{file}: {', '.join(f'{n} {o}' for o, n in found.items())}" for file, found in sorted(by_file.items())]
    return [*counts, *details]


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    if not (terminal := config.pluginmanager.get_plugin("terminalreporter")).stats:
        return
    took = f"{(time.monotonic() - STARTED) / 60:.1f} minutes"
    lines = [*machine(), "", *results(terminal.stats), "", f"make test-gpu took {took}"]
    terminal.write_line("\n".join(["", "To report a bug, paste this:", "```", *lines, "```"]))
