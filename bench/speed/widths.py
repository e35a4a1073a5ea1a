"""Sweeps the width of one shard from 1 to 4096 members, on one core or one GPU.

python -m bench.speed.widths ppo-cartpole sac-pendulum --device cuda
"""

import argparse
from contextlib import closing

import torch

from bench.speed.fnrl_worker import algorithm
from bench.speed.workloads import WORKLOADS
from fnrl.engine.calls import make_call
from fnrl.engine.cuda.gpus import release_memory
from fnrl.engine.reproducible import reproducible
from fnrl.envs.source import resolve
from fnrl.experiment.tools.profiling.shard import TimedShard


def fnrl_rate(
    name: str, members: int, device: torch.device, seconds: float, inductor: bool
) -> tuple[float, float]:
    """Member-steps a second, and the seconds spent compiling."""
    algo, env = algorithm(WORKLOADS[name]), resolve(WORKLOADS[name].env)
    with reproducible("float32", device):
        call = make_call("inductor" if inductor else True, device)
        with closing(TimedShard(algo, env, members, call, device)) as shard:
            return shard.rate(seconds), shard.compile_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--members", type=int, nargs="+", default=[1, 16, 256, 2048, 4096])
    parser.add_argument("--seconds", type=float, default=3.0, help="for each width")
    parser.add_argument("--inductor", action="store_true", help="use torch.compile on a CPU too")
    arguments = parser.parse_args()
    print("| Workload | Members | Member-steps/s | Compiling, s |\n" + "| --- " * 4 + "|")
    for name in arguments.workloads:
        for members in arguments.members:
            job = name, members, arguments.device, arguments.seconds
            rate, compiling = fnrl_rate(*job, arguments.inductor)
            release_memory()
            print(f"| {name} | {members} | {rate:,.0f} | {compiling:.1f} |", flush=True)


if __name__ == "__main__":
    main()
