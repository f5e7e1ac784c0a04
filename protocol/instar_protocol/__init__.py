"""The wire between Instar's services. docs/protocol.md describes it for other languages."""
