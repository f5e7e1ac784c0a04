"""The engine that needs only Transformers, on a CPU or one GPU.

Its key-value cache is a tree with a node for each distinct prefix. The words in this package:

    slot   a place in the cache, with the keys and values of one node
    path   the slots of a sequence's tokens, from its first token on
    row    a token that goes through the model in this step
    step   one forward pass, which prefills and decodes together, and a sampled token for each sequence that is ready

`engine` queues requests and runs steps. In a step, `forward` gives the new tokens their slots from `prefix_cache` and
calls the model, `attention` lets each row attend to its path, and `sampling` draws the next tokens. Models that cannot
run as a tree use `padded_forward`. With `engine.compile`, `forward` leaves the steps that only decode to `compiled`.
"""
