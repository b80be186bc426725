"""What accum costs a DeePMD-kit run: time a frame beside stock's, and the price of its order of frames.

    python benchmarks/deepmd_speed.py [--inputs FOLDER] [--effort 1]

FOLDER holds water.json and combustion.json. Loader workers are left at their defaults.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from harness.figures import paired, table, turns
from harness.inputs import arguments, build_trainer, config_of, for_child, has_inputs
from harness.processes import hand_back, measured
from tqdm import tqdm

BACKENDS = {"pt": "torch", "pd": "paddle", "pt_expt": "torch"}
ORDERS = {"stock dp": None, "accum, stock order": "stock", "accum": "global"}
# Windows in a turn, and rounds. Stock's pt_expt cannot read the molecules, which have no box.
WORK = {
    ("water", "pt"): (3, 12),
    ("water", "pd"): (2, 5),
    ("water", "pt_expt"): (2, 6),
    ("combustion", "pt"): (16, 12),
    ("combustion", "pd"): (12, 8),
}
LATE = 10**7


def time_a_frame(backend: str, path: Path, effort: float) -> dict[str, list[float]]:
    """Seconds a frame at batch size 1, from the first forward pass of a run's second window to its last."""
    import accum.deepmd

    windows, rounds = WORK[path.stem, backend]
    window = json.loads(path.read_text())["training"]["acc_freq"]
    wrapper, stamps = importlib.import_module(f"deepmd.{backend}.train.wrapper").ModelWrapper, []

    @functools.wraps(wrapper.forward)
    def forward(*args: Any, real: Any = wrapper.forward, **kwargs: Any) -> Any:
        stamps.append(time.perf_counter())
        return real(*args, **kwargs)

    wrapper.forward, trainers = forward, {}
    for name, order in ORDERS.items():
        config = config_of(path.parent, path.stem, 1, (windows + 1) * window + 1, acc_freq=window)
        if order:
            config["training"]["accum"] = {"data_order": order, "pack": False}
        trainers[name] = build_trainer(backend, config)
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for name in turns(trainers, 1 + max(2, round(rounds * effort))):
        if ORDERS[name]:
            accum.deepmd.wrap(trainers[name], window, data_order=ORDERS[name], pack=False)
        stamps.clear()
        trainers[name].run()
        times[name].append((stamps[-1] - stamps[window]) / (windows * window))
    return {name: values[1:] for name, values in times.items()}


def made_up(layout: str) -> Any:
    """A source with stand-ins for DeePMD-kit's readers, since choosing a batch reads nothing."""
    from accum.deepmd.data.database import Database
    from accum.deepmd.data.systems import Systems

    if layout.startswith("LMDB"):
        atoms = np.random.default_rng(0).integers(3, 100, LATE).astype(np.int32)
        reader = SimpleNamespace(
            lmdb_path="",
            frame_system_ids=None,
            frame_nlocs=atoms,
            nloc_groups={n: np.flatnonzero(atoms == n) for n in range(3, 100)},
            availability_groups=lambda frames: [frames],
            get_batch_size_for_nloc=lambda _: 1,
            mixed_nloc=False,
        )
        return functools.partial(Database, reader, {})
    count = 10_000 if layout.startswith("10,000") else 1
    size = LATE // count
    system = SimpleNamespace(dirs=[None], prefix_sum=[size], nframes=size, natoms=8, modifier=None)
    return functools.partial(Systems, [system] * count, [""] * count, [1] * count, {})


def order_cost(layout: str) -> tuple[float, float, float, float]:
    """Seconds a batch, seconds to the first batch from 0 and from `LATE`, and the peak of bytes."""
    from accum.deepmd.data.sampler import Sampler

    build, batches = made_up(layout), 200_000

    def run(first: int, count: int) -> tuple[float, float]:
        start = time.perf_counter()
        order = Sampler({"": build()}, 1, "training")
        order.spec(first)
        ready = time.perf_counter()
        for number in range(first + 1, first + count):
            order.spec(number)
        return ready - start, (time.perf_counter() - ready) / count

    run(0, 1)  # imports
    (fresh, each), (late, _) = run(0, batches), run(LATE, 1)
    tracemalloc.start()
    run(LATE - batches // 4, batches // 2)  # into a second pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return each, fresh, late, peak


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--backends", nargs="+", choices=list(BACKENDS), default=list(BACKENDS))
    flags = parser.parse_args()
    if flags.one:
        hand_back(time_a_frame(flags.one[1], flags.inputs / f"{flags.one[0]}.json", flags.effort))
        return
    if not has_inputs(flags):
        return
    rows, quickest = [], np.inf
    jobs = [job for job in WORK if job[1] in flags.backends and importlib.util.find_spec(BACKENDS[job[1]])]
    for data, backend in tqdm(jobs, unit="measurement", disable=None):
        stock, stock_order, ours = measured(for_child(__file__, flags, data, backend))[0].values()
        quickest = min(quickest, np.median(ours))
        milliseconds = f"{np.median(stock) * 1e3:.1f}"
        rows.append([data, backend, milliseconds, paired(ours, stock), paired(ours, stock_order)])
    header = ["data", "backend", "stock dp (ms)", "accum / stock dp", "global order / stock order"]
    table("DeePMD-kit, time a frame: median of paired ratios (quartiles)", header, rows)
    rows = []
    for layout in ("10,000 systems of 1,000", "one system", "LMDB, 97 sizes"):
        each, fresh, late, peak = order_cost(layout)
        cost = [f"{each * 1e6:.1f}", f"{each / quickest:.2%}", f"{peak / 1e6:.0f}"]
        rows.append([layout, *cost, f"{fresh:.2f}", f"{late:.2f}"])
    header = ["10 million frames", "choosing a batch (µs)", "of the quickest frame above", "peak (MB)"]
    header += ["ready at batch 0 (s)", "at batch 10 million (s)"]
    table("The order of frames, at batch size 1", header, rows)


if __name__ == "__main__":
    main()
