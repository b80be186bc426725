"""The promise, stated once, and held against each trainer through its own command.

`test_*.py` have the cases. `trainer.py` says what a trainer supplies, and `trainers/` has each one's.
"""
