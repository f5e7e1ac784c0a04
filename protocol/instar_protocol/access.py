"""Where a bus is, and how to log in. Secrets come from the environment alone, so nothing ever saves a secret."""

import os
import ssl
from dataclasses import dataclass, field, fields
from typing import Any

from instar_protocol.errors import InstarError

_FILE_FIELDS = ("credentials_file", "tls_ca", "tls_cert", "tls_key")


@dataclass(frozen=True, repr=False)
class Credentials:
    """What a NATS server may ask of a client. Each field has a variable: `token` is INSTAR_BUS_TOKEN, and so on.

    Attributes:
        token: A token.
        user: A user's name.
        password: That user's password.
        credentials_file: The path of a NATS .creds file.
        tls_ca: The path of the certificate of the authority that signed the server's certificate.
        tls_cert: The path of the client's certificate.
        tls_key: The path of that certificate's key.
    """

    token: str | None = None
    user: str | None = None
    password: str | None = None
    credentials_file: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    @classmethod
    def from_environment(cls, take: bool = False) -> "Credentials":
        """Reads the variables. `take` also removes them, so that programs which an agent starts do not inherit them."""
        values = {}
        for credential in fields(cls):
            variable = _variable(credential.name)
            values[credential.name] = os.environ.get(variable) or None  # an empty variable counts as unset
            if take:
                os.environ.pop(variable, None)
        return cls(**values)

    def environment(self) -> dict[str, str]:
        """Returns the variables that give these credentials, and no others, to a child process."""
        return {_variable(name): value or "" for name, value in vars(self).items()}

    def options(self) -> dict[str, Any]:
        """Returns keyword arguments for nats-py's `connect`. Raises InstarError for a file that cannot be used."""
        for name in _FILE_FIELDS:
            path = getattr(self, name)
            if path and not os.path.isfile(path):
                raise InstarError(f"{_variable(name)} must name a file")
        options: dict[str, Any] = {
            "token": self.token,
            "user": self.user,
            "password": self.password,
            "user_credentials": self.credentials_file,
        }
        if self.tls_ca or self.tls_cert:
            options["tls"] = self._tls_context()
        return options

    def _tls_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except ssl.SSLError as error:
            raise InstarError(f"the bus's TLS files cannot be used: {error}") from None
        return context


@dataclass(frozen=True)
class BusAddress:
    """All that a client needs to join a run.

    Attributes:
        url: The NATS server's URL.
        run: The run's name, which keeps its messages apart from those of other runs on the server.
        credentials: How to log in.
    """

    url: str
    run: str
    credentials: Credentials = field(default=Credentials(), repr=False)


def _variable(field_name: str) -> str:
    return f"INSTAR_BUS_{field_name.upper()}"
