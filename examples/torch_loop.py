"""A plain PyTorch loop with ragged batches. Run it with python, or with torchrun on any number of ranks."""

import os

import torch
import torch.distributed as dist

import accum

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
batches = [torch.randn(1 + i % 7, 4) for i in range(101)][rank::ranks]

acc = accum.Accumulator(model, optimizer, acc_freq=4, scheduler=scheduler, max_grad_norm=1.0)
for epoch in range(5):
    for x in batches:
        with acc.micro_step() as step:
            loss = torch.nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
            step.backward(loss, weight=len(x))
    acc.flush()
    with acc.paused(), torch.no_grad():
        x = torch.randn(256, 4)
        error = torch.nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True)).item()
    if rank == 0:
        print(f"epoch {epoch}: {acc.counters.updates} updates, validation loss {error:.3f}")
if ranks > 1:
    dist.destroy_process_group()
