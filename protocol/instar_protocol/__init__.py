"""How Instar's services talk to each other. docs/protocol.md describes the same for other languages.

Read `messages` for what is sent, `bus` for how it travels, `actor` for the base of every service, and `generation`
for how a request reaches an engine.
"""
