"""Fine-tunes distilgpt2 on texts of very different lengths, and compares gradients with the padded batch's.

    python benchmarks/language_model.py

The texts are docstrings of Python's standard library. The model is downloaded from Hugging Face.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import random
from typing import Any

import torch
from accelerate import Accelerator
from harness.figures import table
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import accum

MODEL, ACC_FREQ, UPDATES, LONGEST = "distilbert/distilgpt2", 8, 6, 160


def texts() -> list[str]:
    modules = map(importlib.import_module, ("argparse", "difflib", "statistics", "textwrap", "heapq"))
    found = sorted(
        {inspect.getdoc(f) or "" for m in modules for _, f in inspect.getmembers(m, inspect.isroutine)}
    )
    return random.Random(0).sample([text for text in found if len(text) > 15], ACC_FREQ * UPDATES)


def loss_of(model: Any, batch: Any) -> Any:
    return model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss


def gradient(model: Any) -> Any:
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def error(got: Any, expected: Any) -> float:
    return ((got - expected).norm(dtype=torch.float64) / expected.norm(dtype=torch.float64)).item()


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()  # dropout would differ from pass to pass
    other, accelerator = copy.deepcopy(model), Accelerator(cpu=True, gradient_accumulation_steps=ACC_FREQ)
    seen = []
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    acc = accum.Accumulator(model, optimizer, ACC_FREQ, on_update=lambda _: seen.append(gradient(model)))

    def encode(batch: list[str]) -> Any:
        return tokenizer(batch, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")

    corpus, rows = texts(), []
    for index in tqdm(range(UPDATES), unit="update", disable=None):
        window = corpus[index * ACC_FREQ :][:ACC_FREQ]
        singles = [encode([text]) for text in window]
        other.load_state_dict(model.state_dict())
        other.zero_grad()
        loss_of(other, encode(window)).backward()
        expected = gradient(other)
        other.zero_grad()
        for batch in singles:
            with accelerator.accumulate(other):
                accelerator.backward(loss_of(other, batch))
            with acc.micro_step() as step:  # every token but the first is predicted
                step.backward(loss_of(model, batch), weight=batch["attention_mask"][:, 1:].sum())
        assert step.update is not None
        lengths = [batch["input_ids"].numel() for batch in singles]
        errors = f"{error(seen.pop(), expected):.1e}", f"{error(gradient(other), expected):.2f}"
        rows.append([index, f"{min(lengths)} to {max(lengths)}", f"{step.update.loss:.2f}", *errors])
    table(None, ["Update", "Tokens a text", "Loss", "accum's error", "Accelerate's error"], rows)


if __name__ == "__main__":
    main()
