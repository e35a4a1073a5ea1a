import os

import pytest

from fnrl.experiment.plan import allotment

PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}
V1_JOB = "cpu,cpuacct/slurm/job_7/cpu.cfs_"


@pytest.fixture(autouse=True)
def four_of_eight_cores(tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("3:cpu,cpuacct:/slurm/job_7\n0::/slurm/job_7/step_0\n")
    monkeypatch.setattr(allotment, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(allotment, "CGROUPS", tmp_path)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)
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
        ({"slurm/job_7/step_0/cpu.max": "200000 100000\n", "cpu.max": "300000 100000\n"}, 2),
        ({"slurm/job_7/step_0/cpu.max": "max 100000\n", "slurm/cpu.max": "300000 100000\n"}, 3),
        ({"slurm/job_8/cpu.max": "100000 100000\n"}, 4),
        ({V1_JOB + "quota_us": "100000\n", V1_JOB + "period_us": "50000\n"}, 2),
    ],
)
def test_the_affinity_and_the_quota_both_limit_the_cores(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    assert allotment.usable_cores() == expected


@pytest.mark.parametrize(
    ("per_task", "on_node", "expected"), [("2", "3", 2), ("", "3", 3), ("16", "", 4), ("x", "", 4)]
)
def test_a_slurm_job_takes_only_its_own_cores(monkeypatch, per_task, on_node, expected):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", per_task)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", on_node)

    assert allotment.usable_cores() == expected


def test_every_core_counts_on_a_system_without_affinity(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")

    assert allotment.usable_cores() == 8
