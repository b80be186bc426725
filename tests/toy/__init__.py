"""A toy trainer: a small message-passing potential with a plain loop, and what it takes to put accum under it.

`model.py` and `alone.py` are the trainer as it would be without accum. `potential.py` and `train.py` are what a
trainer's folder holds. CONTRIBUTING.md walks through them.
"""
