"""The checks that engines and trainer compute the same log-probs, and the right ones."""
