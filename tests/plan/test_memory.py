"""What a process may use, and the limit that follows from it."""

import resource

import psutil
import pytest

from accum.plan import memory
from accum.plan.limit import Cost, Limit
from accum.plan.memory import Room

MB = 2**20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(membership, **folders):
        (tmp_path / "membership").write_text(membership)
        for folder, files in folders.items():
            (place := tmp_path / folder.replace("_", "/")).mkdir(parents=True, exist_ok=True)
            for name, value in files.items():
                (place / f"memory.{name}").write_text(f"{value}\n")

    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    return write


def test_the_limit_of_a_group_above_counts_and_its_cache_of_files_is_free(cgroups, monkeypatch):
    stat = f"anon 5\ninactive_file {100 * MB}\nactive_file {50 * MB}"
    job = {"max": 500 * MB, "high": "max", "current": 350 * MB, "stat": stat}
    cgroups("0::/job/step\n", job=job, job_step={**job, "max": "max"})
    assert memory.host_room() == Room(300 * MB, "the cgroup's limit")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert memory.host_room(readers=1).bytes == 150 * MB - memory.READER


def test_a_container_of_version_1_sees_its_limit_at_the_root(cgroups):
    files = {"limit_in_bytes": 400 * MB, "usage_in_bytes": 300 * MB, "stat": f"total_inactive_file {MB}"}
    cgroups("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n", memory=files)
    assert memory.host_room().bytes == 101 * MB


@pytest.mark.parametrize(
    ("name", "others", "share"),
    [
        ("SLURM_MEM_PER_NODE", {}, 1),
        ("SLURM_MEM_PER_CPU", {"SLURM_CPUS_ON_NODE": "6", "PADDLE_LOCAL_SIZE": "6"}, 1),
        ("SLURM_MEM_PER_NODE", {"SLURM_STEP_TASKS_PER_NODE": "2(x16),1"}, 2),
    ],
)
def test_slurms_memory_is_shared_among_the_ranks_of_a_node(name, others, share, monkeypatch):
    monkeypatch.setattr(memory, "_of_children", lambda _: [])
    held = psutil.Process().memory_info().rss // MB
    for variable, value in {name: str((held + 200) * share), **others}.items():
        monkeypatch.setenv(variable, value)
    assert memory.host_room()[:2] == (pytest.approx(200 * MB, abs=20 * MB), name)
    monkeypatch.setenv(name, "0")  # all of the node's
    assert memory.host_room().bound != name


def test_the_address_space_counts():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 200 * MB, before[1]))
    try:
        room = memory.host_room()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert room[:2] == (pytest.approx(200 * MB, abs=20 * MB), "the limit of the address space")


def learnt(room, weight_bytes=0, **cost):
    limit = Limit("auto")
    limit.learn(Cost(10, 10 * MB + weight_bytes, **cost), Room(room, ""), weight_bytes, True, 1)
    return limit


def test_passes_leave_room_for_the_optimizer_and_believe_what_was_saved():
    assert 500 < learnt(1000 * MB).fits < 1000
    assert learnt(1000 * MB, weight_bytes=100 * MB).fits < 600 * learnt(1000 * MB).fits / 1000
    assert learnt(1000 * MB, saved=100 * MB).fits < 100
    assert learnt(-5 * MB).fits == 1


def test_a_batch_that_fits_stays_whole_and_another_is_cut_no_larger_than_pays():
    limit = learnt(1000 * MB, tensors=10, elements=100_000)
    assert limit.best < 200 < 500 < limit.fits
    assert limit.cut([10] * 50) == [slice(0, 50)]
    assert all(10 * (piece.stop - piece.start) <= limit.best for piece in limit.cut([10] * 200))


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [({"LOCAL_WORLD_SIZE": 1, "WORLD_SIZE": 16}, 1), ({"WORLD_SIZE": 16}, 16), ({}, 1)],
    ids=["one rank on each of 16 nodes", "a launcher that does not say", "no launcher"],
)
def test_a_host_is_divided_among_its_own_ranks(variables, ranks, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert memory.local_ranks() == ranks


def test_the_cores_are_divided_among_the_ranks_that_share_them(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(32))
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8")
    assert memory.cores() == 32
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.cores() == 8


@pytest.mark.parametrize(
    ("text", "megabytes"),
    [("1300M", 1300), ("1300", 1300), (" 1.5 g ", 1536), ("20GiB", 20480), ("2GB", 2048)],
)
def test_a_budget_as_users_type_it(text, megabytes, monkeypatch):
    monkeypatch.setenv(memory.BUDGET, text)
    assert memory.budget() == megabytes * MB


def on_device():
    """Each unit of a pass's size takes 1 MB of 1,000."""
    limit = Limit("auto")
    limit.learn(Cost(10, 10 * MB), Room(1000 * MB, "", recovers=True), 0, False, 1)
    return limit


def test_on_a_device_a_batch_is_tried_whole_and_cut_only_once_it_has_failed():
    limit = on_device()
    assert limit.estimate == 800 and limit.cut([10] * 95) == [slice(0, 95)]
    limit.ran_out(1100)
    assert limit.cut([10] * 95) == [slice(0, 95)] and len(limit.cut([10] * 110)) > 1
    limit.ran_out(600)  # below the estimate, which was therefore wrong
    assert limit.fits == limit.estimate == 300


@pytest.mark.parametrize(("taken", "estimate"), [(50, 1600), (200, 400)])
def test_real_passes_correct_the_estimate_in_both_directions(taken, estimate):
    (limit := on_device()).correct(100, taken * MB)
    assert limit.estimate == pytest.approx(estimate)
