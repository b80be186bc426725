"""The toy trainer's plain loop, without accum."""

import torch

from . import model as toy


def main():
    flags = toy.parser().parse_args()
    model, frames = toy.Model(flags), toy.read_frames(flags.data, flags.cutoff)
    optimizer = toy.optimizer_of(model)
    for update in range(flags.updates):
        batch = toy.collate(toy.frames_of_batch(frames, update, flags.batch_size), model.embedding)
        optimizer.zero_grad()
        toy.loss(model(batch), batch).backward()
        optimizer.step()
    torch.save({"model": model.state_dict()}, f"state-{flags.updates}.pt")
