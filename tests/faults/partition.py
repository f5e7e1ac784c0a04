"""Runs inside a network namespace. The engine and the pool get a second one, which is cut off for 20 seconds."""

import os
import subprocess
import sys
import time
from pathlib import Path

from cluster import wait_until
from instar_services.launch.nats_server import find_server
from live import INSTAR

os.chdir(sys.argv[1])
NEAR, FAR = "10.0.0.1", "10.0.0.2"
holder = subprocess.Popen(["unshare", "--net", "sleep", "600"])
wait_until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
THERE = ["nsenter", "--target", str(holder.pid), "--net"]


def ip(words, side=()):
    subprocess.run([*side, "ip", *words.split()], check=True)


def serve(role, host, side=()):
    settings = [f"bus.url=nats://{NEAR}:4222", "train.steps=16"]
    return subprocess.Popen([*side, *INSTAR, "serve", role, "run.toml", *settings, "--host", host])


ip(f"link add near type veth peer name far netns {holder.pid}")
for side, device, address in [((), "near", NEAR), (THERE, "far", FAR)]:
    for words in ("link set lo up", f"addr add {address}/24 dev {device}", f"link set {device} up"):
        ip(words, side)
subprocess.Popen([find_server(None, print), "--jetstream", "--store_dir", "bus", "--addr", NEAR])
others = [
    serve("router", NEAR),
    serve("broadcaster", NEAR),
    serve("engine", FAR, THERE),
    serve("agent-pool", FAR, THERE),
]
trainer, metrics = serve("trainer", NEAR), Path("run/metrics.jsonl")
wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 4, 200)
ip("link set near down")
time.sleep(20)
ip("link set near up")
assert trainer.wait(300) == 0 and all(service.poll() is None for service in others)
