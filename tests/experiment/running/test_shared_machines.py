"""Memory limits, network disks, and systems that are not POSIX."""

import errno
import os
import stat
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from filelock import FileLock

import fnrl
from fnrl.core import children
from fnrl.experiment.plan import allotment
from fnrl.experiment.running import job, placement
from fnrl.experiment.running.executors.base import attempt, pack
from fnrl.experiment.store import files
from tests.experiment.runs import SAC, assert_same_run, run_python, train

MB = 2**20
NFS_LEASE_SECONDS = 90


@pytest.mark.parametrize(
    ("membership", "limits", "variables", "megabytes"),
    [
        ("0::/", {"memory.max": 50 * MB}, {}, 50),
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/memory.max": 40 * MB, "memory.max": "max"},
            {},
            40,
        ),
        ("4:cpu,memory:/job_7", {"memory/job_7/memory.limit_in_bytes": 30 * MB}, {}, 30),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 20 * MB}, {}, 20),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "60"}, 60),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "4"}, 40),
        ("0::/", {"memory.max": 70 * MB}, {"SLURM_MEM_PER_NODE": "0"}, 70),
        (
            "0::/",
            {},
            {"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_PER_TASK": "3", "SLURM_CPUS_ON_NODE": "6"},
            30,
        ),
        ("0::/job", {"job/memory.max": 90 * MB, "job/memory.current": 60 * MB}, {}, 30),
        ("0::/job", {"job/memory.max": "max", "job/memory.high": 25 * MB}, {}, 25),
        (
            "0::/user/job",
            {
                "user/job/memory.max": 80 * MB,
                "user/memory.max": 100 * MB,
                "user/memory.current": 95 * MB,
                "user/memory.stat": f"shmem {MB}\nactive_file {10 * MB}\ninactive_file {20 * MB}",
            },
            {},
            35,
        ),
        (
            "4:memory:/job",
            {
                "memory/job/memory.limit_in_bytes": 100 * MB,
                "memory/job/memory.usage_in_bytes": 90 * MB,
                "memory/job/memory.stat": f"inactive_file {MB}\ntotal_inactive_file {5 * MB}",
            },
            {},
            15,
        ),
    ],
)
def test_the_tightest_limit_is_respected(monkeypatch, membership, limits, variables, megabytes):
    Path("membership").write_text(membership + "\n")
    for name, limit in limits.items():
        Path("groups", name).parent.mkdir(parents=True, exist_ok=True)
        Path("groups", name).write_text(f"{limit}\n")
    monkeypatch.setattr(allotment, "MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(allotment, "CGROUPS", Path("groups"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert allotment.host_memory() == megabytes * MB
    with pytest.raises(fnrl.FnrlError, match=r"MB is available; lower buffer_size"):
        train(SAC.replace(buffer_size=10**7), steps=10**7)


def enormous(inputs, outputs):
    return torch.nn.Sequential(torch.nn.Linear(inputs, 2**50), torch.nn.Linear(2**50, outputs))


@pytest.mark.parametrize("settings", [{"hidden": (60_000, 60_000)}, {"actor_network": enormous}])
def test_networks_that_cannot_fit_are_refused_in_words(monkeypatch, settings):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "16000")
    with pytest.raises(fnrl.FnrlError, match=r"memory.*(lower hidden|make them smaller)"):
        train(fnrl.PPO(**settings))


def test_episodes_go_to_disk_between_checkpoints_and_none_is_lost(monkeypatch):
    train(steps=160, dir="unbroken")
    monkeypatch.setattr("fnrl.experiment.running.shard_training.UNSAVED_EPISODES", 20)

    train(steps=160, dir="run")

    logs = Path("run").glob("shards/0000/log-*")
    sizes = [len(files.read_tensors(path).get("episodes.0.slot", ())) for path in logs]
    assert sum(sizes) == 104
    assert max(sizes) <= 28
    assert_same_run("run", "unbroken")


def test_each_new_name_is_synced_before_the_next_is_given(monkeypatch):
    def replace(path, target):
        if target.parent.name != "live":
            events.append(("named", target.parent.stat().st_ino))
        return original(path, target)

    def fsync(descriptor):
        if stat.S_ISDIR((found := os.fstat(descriptor)).st_mode):
            events.append(("synced", found.st_ino))

    original, events = Path.replace, []
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(os, "fsync", fsync)

    train(SAC, dir="runs/run")

    named = [index for index, (what, _) in enumerate(events) if what == "named"]
    assert len(named) == 1 + len(list(Path("runs/run").glob("shards/*/*.safetensors")))
    assert all(events[index + 1] == ("synced", events[index][1]) for index in named)
    for above in (".", "runs", "runs/run/shards"):
        assert ("synced", Path(above).stat().st_ino) in events


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EIO])
def test_a_disk_that_syncs_no_directory_is_usable_and_one_that_fails_is_not(monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    if number == errno.EIO:
        with pytest.raises(fnrl.FnrlError, match="cannot write note"):
            files.write_bytes(Path("note"), b"text")
    else:
        files.write_bytes(Path("note"), b"text")
        assert Path("note").read_bytes() == b"text"


def test_a_shard_waits_out_a_lock_that_is_slow_to_go():
    assert job.LOCK_SECONDS > NFS_LEASE_SECONDS
    train(dir="run")
    lock = FileLock("run/shards/0000/lock", thread_local=False)
    lock.acquire()
    threading.Timer(1, lock.release).start()

    run = train(steps=24, dir="run")

    assert (run.members[0].steps, lock.is_locked) == (24, False)


@pytest.mark.parametrize(("method", "place"), [("read_bytes", "live"), ("stat", "shards")])
def test_stale_reads_cost_nothing(monkeypatch, method, place):
    def stale_at_first(path, **options):
        if place in path.parts and path.suffix and path not in failed:
            failed.append(path)
            raise OSError(errno.ESTALE, "Stale file handle")
        return original(path, **options)

    train(steps=24, dir="unbroken")
    train(dir="run")
    original, failed = getattr(Path, method), []
    with monkeypatch.context() as patch:
        patch.setattr(Path, method, stale_at_first)
        train(steps=24, dir="run")

    assert failed
    assert_same_run("run", "unbroken")


WITHOUT_POSIX = """
import os, signal, sys
import filelock, gymnasium, matplotlib.figure, pandas, psutil, scipy.stats, torch._dynamo
for name in "SIGHUP SIGKILL SIGURG SIGALRM SIGUSR1 pthread_kill pthread_sigmask setitimer".split():
    delattr(signal, name)
for name in "fork getuid killpg setsid getsid sched_getaffinity sysconf".split():
    delattr(os, name)
sys.modules |= dict.fromkeys(["fcntl", "resource", "pwd", "termios"])
from tests.experiment.runs import *
for steps in (16, 24):
    run = train(SAC, steps=steps, dir="run", eval_every=8, progress=True)
assert run.members[0].steps == 24
run.best().policy().act([0, 0])
"""


@pytest.mark.slow
def test_an_eager_run_in_one_process_makes_no_posix_only_call():
    run_python(WITHOUT_POSIX)
    assert fnrl.load("run").members[0].status == "finished"


def test_on_windows_a_run_stays_in_one_process_or_says_what_to_install(monkeypatch):
    windows = SimpleNamespace(platform="win32")
    monkeypatch.setattr(allotment, "sys", windows)
    monkeypatch.setattr(children, "sys", windows)
    monkeypatch.setattr(placement, "is_tiny", lambda *_: False)

    assert [member.status for member in train(seeds=2, workers=None).members] == ["finished"] * 2
    with pytest.raises(fnrl.FnrlError, match=r"wsl --install.*workers=1"):
        train(seeds=2, workers=2)


def test_a_workers_own_libraries_come_before_the_callers(monkeypatch):
    monkeypatch.setattr("sys.path", path := ["/on/the/node"])
    _, pickled = pack(psutil.cpu_count)

    assert attempt(["/on/the/driver"], pickled) == []
    assert path == ["/on/the/node", "/on/the/driver"]
