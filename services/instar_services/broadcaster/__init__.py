"""The broadcaster: orders each push of weights, and announces it."""
