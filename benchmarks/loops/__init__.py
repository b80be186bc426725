"""The training loops that run.py compares, and the process that measures them."""
