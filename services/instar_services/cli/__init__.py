"""The `instar` command. Its modules only parse arguments and call the code that does the work."""

from instar_services.cli.app import app, main

__all__ = ["app", "main"]
