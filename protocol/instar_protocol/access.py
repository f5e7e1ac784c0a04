"""Where a bus is, and how to get in. Secrets come from the environment alone, so nothing ever saves one."""

import os
import ssl
from dataclasses import dataclass, field, fields
from typing import Any

from instar_protocol.errors import InstarError


@dataclass(frozen=True, repr=False)
class Credentials:
    """Each is read from INSTAR_BUS_ and its name in capitals."""

    token: str | None = None
    user: str | None = None
    password: str | None = None
    credentials_file: str | None = None
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    @classmethod
    def from_environment(cls, take: bool = False) -> "Credentials":
        """`take` removes them, so that the programs which an agent starts do not inherit them."""
        read: Any = os.environ.pop if take else os.environ.get
        return cls(*(read(f"INSTAR_BUS_{key.name.upper()}", None) or None for key in fields(cls)))

    def environment(self) -> dict[str, str]:
        return {f"INSTAR_BUS_{name.upper()}": value or "" for name, value in vars(self).items()}

    def options(self) -> dict[str, Any]:
        """For nats-py's connect."""
        options: dict[str, Any] = {"token": self.token, "user": self.user, "password": self.password}
        for name in ("credentials_file", "tls_ca", "tls_cert", "tls_key"):
            if (path := getattr(self, name)) and not os.path.isfile(path):
                raise InstarError(f"INSTAR_BUS_{name.upper()} must name a file")
        if self.tls_ca or self.tls_cert:
            try:
                options["tls"] = context = ssl.create_default_context(cafile=self.tls_ca)
                if self.tls_cert:
                    context.load_cert_chain(self.tls_cert, self.tls_key)
            except ssl.SSLError as error:
                raise InstarError(f"the bus's TLS files cannot be used: {error}") from None
        return options | {"user_credentials": self.credentials_file}


@dataclass(frozen=True)
class BusAddress:
    url: str
    run: str
    credentials: Credentials = field(default=Credentials(), repr=False)
