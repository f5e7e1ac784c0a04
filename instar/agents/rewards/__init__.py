"""`agent.rewards`: plain functions that score episodes. docs/rewards.md describes the contract.

functions.py loads a function and calls it, arguments.py says what each form of function is given, and scoring.py
applies the functions to episodes. judge.py is a reward function that Instar ships.
"""
