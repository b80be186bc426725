"""The default `weight` keeps what the input optimises. The reference is stock at the large batch."""

import numpy as np
import pytest

from . import systems
from .jobs import DPA1, STOCK_ORDER, by_updates, descriptor, multi_task, only, training
from .test_matches_stock import SUMMING, TORCH, cases, fitting
from .test_packing import DENS, PACK, POPULATION, ROOT, mixed, molecule

NO_MEANS = {**SUMMING, "root": (TORCH, ROOT), "population": (("pt",), POPULATION)}


@cases(NO_MEANS)
def test_dividing_the_batch_changes_nothing_even_if_the_loss_is_no_mean(bench, name):
    stock = bench.change(NO_MEANS[name][1]).stock()
    bench.accum(by_updates()).assert_matches(stock)
    bench.accum(by_updates(2, 2, **PACK)).assert_matches(stock)


@pytest.mark.parametrize("keys", [{}, PACK])
def test_a_short_batch_counts_by_its_frames(bench, keys):
    stock = bench.use(systems.write(bench.folder / "five", systems.frames(5))).stock(training(5))
    ours = bench.accum(by_updates(2, 4, **keys))
    ours.assert_matches(stock)
    assert ours.journal("weight")[-1] == pytest.approx(4 * 2)


@pytest.mark.parametrize("keys", [{}, PACK, {"data_order": "stock"}])
def test_a_system_smaller_than_its_batch_keeps_its_share(bench, keys):
    """Each batch has its system's mean size, so all count equally, as in a plain loop."""
    one = systems.frames(1, seed=1)
    bench.use([systems.write(bench.folder / "one", one), bench.data])
    bench.change(training(training_data={"sys_probs": [0.5, 0.5]}))
    ours = bench.accum(by_updates(8, 2, **keys))
    assert ours.journal("weight") == [8, 16, 32]
    if "data_order" not in keys:  # Paddle's own loader draws in threads, so two runs differ in their order
        ours.assert_matches(bench.accum(by_updates(8, 2, **keys, weight="equal")), 1e-13)


@only("pt", "pt-expt")
def test_a_rare_size_in_a_database_keeps_its_share(bench):
    bench.use(systems.lmdb(bench.folder / "rare.lmdb", (6, 6, 6, 6, 3)))
    bench.accum(by_updates(3, 2)).assert_matches(bench.accum(by_updates(3, 2, weight="equal")), 1e-13)


@only("pt")
def test_a_short_batch_does_so_in_stocks_order_and_in_a_database(bench):
    stock = bench.use(systems.write(bench.folder / "five", systems.frames(5))).stock(training(5))
    bench.accum(by_updates(2, 4), STOCK_ORDER).assert_matches(stock)
    stock = bench.use(systems.lmdb(bench.folder / "five.lmdb", (6,) * 5)).stock(training(5))
    bench.accum(by_updates(2, 4)).assert_matches(stock)
    bench.accum(by_updates(2, "mix:24")).assert_matches(stock)


@only("pt", "pd")
def test_full_batches_count_equally_whichever_system_they_are_from(bench):
    mixed(bench).change(training([4, 2, 1]))
    ours = bench.accum(by_updates(6, None))
    ours.assert_matches(bench.accum(by_updates(6, None, weight="equal")), 1e-13)
    assert abs(ours.weights() - bench.accum(by_updates(6, None, weight="frames")).weights()).max() > 1e-5


@only("pt")
def test_one_batch_an_update_trains_as_stock_does_short_or_not(bench):
    bench.change(SUMMING["property"][1]).use(systems.write(bench.folder / "five", systems.frames(5)))
    ours = bench.accum(STOCK_ORDER)
    ours.assert_matches(bench.stock())
    assert ours.journal("weight")[-1] == 4


@only(*TORCH)
def test_a_root_is_not_taken_for_a_mean_because_two_batches_held_one_frame(bench):
    sizes = {"one": 1, "six": 6}
    bench.change(ROOT).use([systems.write(bench.folder / k, systems.frames(n, n)) for k, n in sizes.items()])
    bench.change(training(training_data={"sys_probs": [0.9, 0.1]}))
    for weight in ("auto", "equal"):
        plain = bench.accum(by_updates(8, weight=weight))
        bench.accum(by_updates(8, weight=weight, **PACK)).assert_matches(plain)


@only("pt")
@pytest.mark.parametrize("model", ["graphs", "whole frames"])
def test_a_root_over_frames_of_any_size_is_that_of_stocks_padded_batch(bench, model):
    if model == "graphs":
        bench.change(descriptor(DPA1), ROOT)
    else:
        loss = {"type": "property", "loss_func": "rmse"}
        bench.change({"model": DENS["model"]}, fitting("property", loss, property_name="gap", task_dim=2))
    stock = bench.use(systems.lmdb(bench.folder / "mixed.lmdb", (6, 4, 5, 3))).stock(training("mix:24"))
    bench.accum(by_updates()).assert_matches(stock)
    bench.accum(by_updates(max_atoms=7)).assert_matches(stock)


@only("pt")
def test_a_root_over_periodic_and_open_frames_is_that_of_one_batch(bench):
    """In a cell this large, an atom sees no image."""
    values = {**systems.frames(1), "box": 50 * np.eye(3).reshape(1, 9)}
    cell, small = systems.write(bench.folder / "cell", values), molecule(bench.folder / "small", 4)
    periodic = bench.change(ROOT).use([small, cell]).accum(by_updates(6))
    (bench.folder / "cell" / "nopbc").touch()
    bench.accum(by_updates(6)).assert_matches(periodic)


@only("pd")
def test_a_task_whose_loss_sums_keeps_its_share_of_the_window(bench):
    def two(config):
        config = multi_task(config)
        config["loss_dict"]["two"]["loss_func"] = "mae"
        return config

    job = bench.job(by_updates(8, 2), transform=two).run("accum")
    assert job.journal("weight")[-1] == pytest.approx(4 * 8)
