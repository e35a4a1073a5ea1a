"""Sweeps the width of one shard from 1 to 4096 members, on one core or one GPU.

python -m bench.members ppo-cartpole sac-pendulum --device cuda
"""

import argparse
from contextlib import closing

import torch

from bench.fnrl_worker import algorithm
from bench.workloads import WORKLOADS
from fnrl.engine.calls import make_call
from fnrl.envs.source import resolve
from fnrl.experiment.profiling.shard import TimedShard


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--members", type=int, nargs="+", default=[1, 16, 256, 2048, 4096])
    parser.add_argument("--seconds", type=float, default=3.0, help="for each width")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("| Workload | Members | Member-steps/s | Compiling, s |\n| --- | --- | --- | --- |")
    for name in arguments.workloads:
        algo, env = algorithm(WORKLOADS[name]), resolve(WORKLOADS[name].env)
        for members in arguments.members:
            call = make_call(True, arguments.device)
            with closing(TimedShard(algo, env, members, call, arguments.device)) as shard:
                rate = shard.rate(arguments.seconds)
            print(f"| {name} | {members} | {rate:,.0f} | {shard.compile_seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
