import os

import pytest

from fnrl.experiment.running.executors import cores

PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.fixture(autouse=True)
def four_of_eight_cores(tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    monkeypatch.setattr(cores, "CGROUP", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5}, raising=False)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 4),
        ({"cpu.max": "max 100000\n"}, 4),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "600000 100000\n"}, 4),
        ({"cpu.max": ""}, 4),
        ({"cpu/cpu.cfs_quota_us": "300000\n", **PERIOD}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", **PERIOD}, 4),
    ],
)
def test_the_affinity_and_the_quota_both_limit_the_cores(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    assert cores.usable_cores() == expected


def test_every_core_counts_on_a_system_without_affinity(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")

    assert cores.usable_cores() == 8
