"""What engine and trainer share: loading a Transformers model, its experts, and its linear layers on a CPU."""
