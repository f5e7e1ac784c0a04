"""The trainable model: loading, packing and log-probs."""
