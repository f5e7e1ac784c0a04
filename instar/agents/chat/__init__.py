"""Agents that own their loop, and reach the model through a stock SDK."""
