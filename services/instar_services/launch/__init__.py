"""`instar run`: a whole run on this machine."""
