"""Text to token ids, and the record of which ids were sampled."""
