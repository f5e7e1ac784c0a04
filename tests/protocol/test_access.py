"""Each way into a bus, against a real server that demands it."""

import base64
import contextlib
import json
import socket
import subprocess

import nkeys
import pytest

from instar_protocol.access import BusAddress, Credentials
from instar_protocol.bus import Bus
from instar_protocol.errors import InstarError
from instar_protocol.messages import Done
from instar_services.launch.nats_server import find_server
from instar_services.launch.processes import Children


def key_pair(prefix, letter):
    return nkeys.from_seed(bytearray(nkeys.encode_seed(letter * 32, prefix)))


def signed(issuer, subject, claims):
    def text(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims | {"version": 2}}
    head = ".".join(text(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return f"{head}.{text(issuer.sign(head.encode()))}"


def with_credentials_file(folder):
    operator, user = key_pair(nkeys.PREFIX_BYTE_OPERATOR, b"o"), key_pair(nkeys.PREFIX_BYTE_USER, b"u")
    account, system = (key_pair(nkeys.PREFIX_BYTE_ACCOUNT, letter) for letter in (b"a", b"s"))
    free = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = free | dict.fromkeys(("conn", "disk_storage", "streams", "consumer"), -1)
    accounts = {
        account.public_key.decode(): signed(operator, account, {"type": "account", "limits": limits}),
        system.public_key.decode(): signed(operator, system, {"type": "account"}),
    }
    blocks = {"NATS USER JWT": signed(account, user, {"type": "user", **free}), "USER NKEY SEED": user.seed.decode()}
    (folder / "user.creds").write_text(
        "".join(f"-----BEGIN {k}-----\n{v}\n------END {k}------\n\n" for k, v in blocks.items())
    )
    settings = f"operator: {signed(operator, operator, {'type': 'operator'})}\nresolver: MEMORY\n"
    settings += f"system_account: {system.public_key.decode()}\nresolver_preload: {json.dumps(accounts)}"
    return settings, {"CREDENTIALS_FILE": folder / "user.creds"}


def with_tls(folder):
    cert, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bus -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", cert], check=True, capture_output=True, timeout=60)
    settings = f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{cert}", verify: true }}'
    return settings, {"TLS_CA": cert, "TLS_CERT": cert, "TLS_KEY": key}


WAYS = {
    "token": lambda _: ("authorization { token: hush }", {"TOKEN": "hush"}),
    "password": lambda _: ("authorization { user: me, password: hush }", {"USER": "me", "PASSWORD": "hush"}),
    "credentials file": with_credentials_file,
    "tls": with_tls,
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_client_gets_in_with_credentials_and_not_without(way, tmp_path, monkeypatch):
    settings, variables = WAYS[way](tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "server.conf").write_text(f'listen: "127.0.0.1:{port}"\n{settings}\n')
    for name, value in variables.items():
        monkeypatch.setenv(f"INSTAR_BUS_{name}", str(value))
    address = BusAddress(f"nats://127.0.0.1:{port}", "run", Credentials.from_environment(take=True))
    assert "hush" not in repr(address) + repr(address.credentials) and Credentials.from_environment() == Credentials()

    with Children(tmp_path) as children:
        children.start("bus", [find_server(None, print), "-c", tmp_path / "server.conf", "-js", "-sd", tmp_path], {})
        await (bus := Bus(address)).connect()
        await bus.declare()
        await bus.append("trajectories", Done(), "1")
        with pytest.raises(InstarError, match="Authorization" if way != "tls" else "cannot connect"):
            await Bus(BusAddress(address.url, "run")).connect(timeout=0.5)

        heard = b""
        with (
            socket.create_connection(("127.0.0.1", port), timeout=10) as stranger,
            contextlib.suppress(ConnectionError),
        ):
            stranger.sendall(b"CONNECT {}\r\nSUB > 1\r\nPUB instar.run.trajectories 1\r\nx\r\nPING\r\n")
            while more := stranger.recv(4096):
                heard += more
        assert b"MSG" not in heard and b"PONG" not in heard and await bus.last("trajectories") == Done()
        await bus.close()
