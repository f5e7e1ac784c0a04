"""`instar try`: one episode in the foreground, in this process."""
