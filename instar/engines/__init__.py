"""Token ids in; token ids, log-probs and policy versions out."""
