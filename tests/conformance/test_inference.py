"""A model that trained on a frame can run it, with the trainer's own results and within a budget."""

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def assert_same_within_a_budget(bench, command, read):
    """`command(data, alone)` evaluates the large model on that data."""
    recipe, _, _ = bench.dense

    def run(data, alone, **environment):
        done = bench.start(command(data, alone), bench.new_folder(), environment=environment)()
        assert done.status == 0, done.output[-5000:]
        return done

    least, theirs = run(bench.recipe.data, False).peak, run(recipe["data"], True)
    budget = least + (theirs.peak - least) * 2 // 3
    assert theirs.peak - least > 100 << 20, "the model is too small to show anything"
    ours = run(recipe["data"], False, ACCUM_MAX_MEMORY=f"{budget >> 20}M")
    assert ours.peak < budget and "left of ACCUM_MAX_MEMORY" in ours.output
    assert abs(read(theirs.folder)).max() > 0
    np.testing.assert_allclose(read(ours.folder), read(theirs.folder), rtol=0, atol=1e-9)


def test_the_command_that_tests_a_model(bench):
    trained = bench.dense[1].folder
    assert_same_within_a_budget(
        bench, lambda data, alone: bench.trainer.test_command(trained, data, alone), bench.trainer.tested
    )


def test_the_ase_calculator_on_a_sparse_frame_and_then_a_dense_one(bench):
    def command(data, alone):
        script = "conformance.calculate:main"
        return [
            script,
            type(bench.trainer).__module__,
            bench.trainer.model(bench.dense[1].folder),
            data,
            alone,
        ]

    assert_same_within_a_budget(bench, command, lambda folder: np.load(folder / "results.npy"))
