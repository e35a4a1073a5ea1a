"""The steps, in order of value. Each is some commands of `python -m`."""

from typing import NamedTuple

from bench.peers.protocol import ROOT, cores

WHOLE_RUNS = "tests/experiment/test_on_a_gpu.py"


class Step(NamedTuple):
    what: str
    commands: list[list[str]]


def steps_on(device: str) -> dict[str, Step]:
    # Compiling is nearly all of a test's time. Pytest's log handler would slow that down.
    tests = f"pytest -q -m gpu --device {device} -n {len(cores())} --dist worksteal --tb=short"
    tests += " -p no:logging -p no:cacheprovider"

    def timed(what: str, workload: str, members: int, sides: str = "fnrl") -> Step:
        job = ["bench.gpu.timing", workload, str(members), device]
        return Step(f"{what}, {members:,} members", [[*job, side] for side in sides.split()])

    def profile(workload: str, members: int) -> list[str]:
        return f"bench.speed.gpu_kernels {workload} --members {members} --device {device}".split()

    return {
        "train": Step(
            "Every algorithm and part trains, follows the CPU, and resumes to the same bits",
            [f"{tests} {WHOLE_RUNS}".split()],
        ),
        "ppo": timed("PPO on CartPole", "ppo-cartpole", 2048, "fnrl rejax"),
        "sac": timed("SAC at 256x256 on Pendulum", "sac-256", 256),
        "pixels": timed("PPO on MinAtar's Breakout", "ppo-minatar", 32),
        "memory": timed("PPO with an LSTM", "ppo-memory", 256),
        "priorities": timed("DQN with priorities", "dqn-prioritized", 1024),
        "mujoco": timed("PPO on HalfCheetah, stepped on all cores", "ppo-halfcheetah", 64),
        "profile": Step(
            "The time of each kernel, for `ppo` and `sac`",
            [profile("ppo-cartpole", 2048), profile("sac-256", 256)],
        ),
        "tests": Step("The other tests for a GPU", [[*tests.split(), *_other_tests()]]),
    }


def _other_tests() -> list[str]:
    """Only the files that have some, since others import packages that the machine may lack."""
    marked = (path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text())
    return sorted({str(path.relative_to(ROOT)) for path in marked} - {WHOLE_RUNS})
