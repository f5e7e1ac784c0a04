"""The trainer's side of a run, and the files that a run leaves."""
