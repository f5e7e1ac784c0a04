"""A nats-server of a test's own, and the faults that it can have."""

import contextlib
import os
import shutil
import signal
import socket
import time
from urllib.parse import urlsplit

from cluster import wait_until
from instar_services.launch.nats_server import find_server, start_server


@contextlib.contextmanager
def changed_settings(folder, log, old, new):
    """Has the private server in `folder`, which writes to `log`, run with a part of its settings replaced."""
    path = folder / "server.conf"
    original = path.read_text()
    assert old in original

    def load(settings):
        reloads = log.read_text().count("Reloaded server configuration")
        path.write_text(settings)
        os.kill(int((folder / "pid").read_text()), signal.SIGHUP)
        wait_until(lambda: log.read_text().count("Reloaded server configuration") > reloads, 30)

    load(original.replace(old, new))
    try:
        yield
    finally:
        load(original)


def change_token(folder, log, seconds=2):
    """The server sends `-ERR` to every client, and lets none in for so long."""
    with changed_settings(folder, log, 'token: "', 'token: "other'):
        time.sleep(seconds)


class OwnServer:
    """A private bus. `address` stays the same when it restarts."""

    def __init__(self, folder, children):
        self.folder = folder
        self.children = children
        self.log = children.log("bus")
        self.address = start_server(find_server(None, print), folder, "run", children, max_payload=2**20)

    def kill(self):
        self.children.stop(["bus"], grace=0)

    def start(self, empty=False):
        """Starts the server again, with `empty` on a new disk as it were. Returns once it listens."""
        if empty:
            shutil.rmtree(self.folder / "jetstream")
        self.children.restart("bus")
        wait_until(self._listens)

    def restart(self, empty=False):
        self.kill()
        self.start(empty)

    def _listens(self):
        url = urlsplit(self.address.url)
        with socket.socket() as probe:
            return probe.connect_ex((url.hostname, url.port)) == 0
