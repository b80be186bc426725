"""A progress bar and a log whose axis, rate and time left stay right after a resume.

python examples/resume.py --stop-after 150    # stops inside a window, and saves
python examples/resume.py                     # goes on from there
"""

import argparse
import itertools
from pathlib import Path

import torch
from tqdm import tqdm

import accum

UPDATES, CHECKPOINT, LOG = 100, Path("resume.pt"), Path("resume.csv")
parser = argparse.ArgumentParser()
parser.add_argument("--stop-after", type=int, help="micro-steps to run before saving and stopping")
stop_after = parser.parse_args().stop_after


def log(update: accum.Update) -> None:
    """The axis is the count of updates, which a resume neither resets nor doubles."""
    with LOG.open("a") as file:
        file.write(f"{update.index},{update.lrs[0]!r},{update.loss!r}\n")
    bar.set_postfix(loss=update.loss, refresh=False)
    bar.update()


torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, UPDATES)
acc = accum.Accumulator(model, optimizer, acc_freq=4, scheduler=scheduler, on_update=log)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "acc": acc}  # acc goes last
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT, weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(saved[name])

# Rows from after the checkpoint are about to be written again.
rows = LOG.read_text().splitlines(keepends=True) if LOG.exists() else []
LOG.write_text("".join(rows[: acc.counters.updates]))
# `initial` keeps earlier updates out of the bar's speed, and so out of its time left.
bar = tqdm(total=UPDATES, initial=acc.counters.updates, unit="update", disable=None)

# local_micro_steps is this rank's place in its data.
for position in itertools.islice(itertools.count(acc.counters.local_micro_steps), stop_after):
    if acc.counters.updates == UPDATES:
        break
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(position))
    with acc.micro_step() as step:
        step.backward((model(x) - x.sum(1, keepdim=True)).square().mean(), weight=len(x))
bar.close()
torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)
print(acc.counters)
