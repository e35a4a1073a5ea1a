"""Where a GPU's time goes in one workload: its kernels, and how long it waits for Python.

python -m bench.speed.gpu_kernels ppo-cartpole --members 2048
"""

import argparse
from contextlib import closing

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from bench.speed.fnrl_worker import algorithm, environment
from bench.speed.workloads import EVERY_WORKLOAD
from fnrl.engine.calls import make_call
from fnrl.engine.reproducible import reproducible
from fnrl.envs.source import resolve
from fnrl.experiment.tools.profiling.shard import TimedShard


def report(shard: TimedShard, seconds: float, rows: int) -> None:
    rate, each = shard.rate(seconds), shard.members * shard.trainer.loop.iteration_steps
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        iterations = shard.run(0.05)[0] / each
    kernels = [k for k in profiler.key_averages() if k.device_type == DeviceType.CUDA]
    busy = sum(kernel.device_time_total for kernel in kernels) or 1
    print(
        f"{rate:,.0f} member-steps/s after {shard.compile_seconds:.0f} s of compiling. An "
        f"iteration takes {1e3 * each / rate:.2f} ms, of which {busy / iterations / 1e3:.2f} are "
        f"in {sum(kernel.count for kernel in kernels) / iterations:,.0f} kernels."
    )
    print("| Share | Launches | µs each | Kernel |\n" + "| --- " * 4 + "|")
    for kernel in sorted(kernels, key=lambda kernel: -kernel.device_time_total)[:rows]:
        share, launches = kernel.device_time_total / busy, kernel.count / iterations
        name = kernel.key if len(kernel.key) < 90 else f"{kernel.key[:70]}…{kernel.key[-15:]}"
        print(f"| {share:.1%} | {launches:.0f} | {kernel.device_time:.1f} | {name} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=EVERY_WORKLOAD)
    parser.add_argument("--members", type=int, required=True)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--rows", type=int, default=25)
    given = parser.parse_args()
    workload = EVERY_WORKLOAD[given.workload]
    algo, env = algorithm(workload), resolve(environment(workload))
    with reproducible("float32", given.device):
        call = make_call(True, given.device)
        with closing(TimedShard(algo, env, given.members, call, given.device)) as shard:
            report(shard, given.seconds, given.rows)


if __name__ == "__main__":
    main()
