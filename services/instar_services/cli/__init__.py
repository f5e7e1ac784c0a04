"""The `instar` command."""

from instar_services.cli.app import app, main

__all__ = ["app", "main"]
