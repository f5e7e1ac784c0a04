"""Prompts: from files and data sets to the order in which a run takes them."""
