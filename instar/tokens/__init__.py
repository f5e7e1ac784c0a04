"""Text to token ids, and the record of which ids were sampled.

One rule governs this package, token identity: sampled ids are never tokenized again. Only the text between replies
is tokenized, so the trainer scores exactly the ids that the engine saw.

Start with `token_tree`, the record itself. `conversation` builds it for an `Env`, and `history` for a `ChatAgent`.
Both turn text into ids with `chat`, and ids into messages with `replies`.
"""
