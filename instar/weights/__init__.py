"""The shard push, both ends."""
