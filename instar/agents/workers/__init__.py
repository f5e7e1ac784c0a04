"""Agents run in worker processes, so that one which hangs, crashes or swells takes down no more than that."""
