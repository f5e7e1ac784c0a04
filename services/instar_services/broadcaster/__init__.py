"""The broadcaster: coordinates each push of weights, and announces it."""
