"""What the benchmarks share. A benchmark imports from here, and never from another benchmark.

processes.py   runs a command under a time limit, and measures its time and memory
watch.py       runs a trainer's command, and records each of its updates
figures.py     medians, ratios and tables
inputs.py      data and input files
trainers.py    small jobs on generated data, for each trainer
timed_training.py   one training of DeePMD-kit, with its time and the error that it reached
"""
