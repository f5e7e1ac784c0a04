"""`python -m instar_services` is the `instar` command."""

from instar_services.cli import main

main()
