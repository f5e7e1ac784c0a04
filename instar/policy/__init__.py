"""The trainable model, and the way from a batch to the log-probs of its tokens.

Start with policy.py. `Policy.pack` cuts a batch into micro-batches (packing.py, micro_batch.py), each of which enters
the model as a prefix tree or as padded rows (layouts.py, tree_masks.py). `Policy.forward` runs the model (backbone.py)
and turns its hidden states into log-probs (logprobs.py).
"""
