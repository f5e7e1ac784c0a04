"""The engine that needs only Transformers: on a CPU or one GPU."""
