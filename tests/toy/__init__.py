"""A toy trainer: a small message-passing potential with a plain loop, and what puts accum under it.

`model.py` and `alone.py` are the trainer without accum. `potential.py` and `train.py` are what a
trainer's folder holds. CONTRIBUTING.md walks through them.
"""
