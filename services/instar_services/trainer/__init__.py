"""The trainer service: runs the stock training loop, or the user's."""
