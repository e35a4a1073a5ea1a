"""Fills a replay of Pong past its end, and measures it: `python -m bench.speed.replay_size`.

A million rows take about a quarter of an hour, and 8 GB of memory and of disk.
"""

import argparse
import tempfile
from pathlib import Path

import psutil

import fnrl
from bench.peers import pixels
from fnrl.training.frame_rings import FRAMES_PER_ROW


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    rows, memory = parser.parse_args().rows, []
    algo = fnrl.DQN(hidden=(), num_envs=8, train_freq=16, gradient_steps=0, buffer_size=rows)

    def note(progress: fnrl.Progress) -> None:
        if progress.steps:
            memory.append(psutil.Process().memory_info().rss)

    with tempfile.TemporaryDirectory() as directory:
        steps = int(1.05 * FRAMES_PER_ROW * rows)  # so that the ring of frames turns over too
        fnrl.train(algo, fnrl.Batched(pixels.atari), steps=steps, dir=directory, callback=note)
        disk = sum(path.stat().st_size for path in Path(directory).glob("shards/*/*"))
    print(
        f"{rows:,} rows: the process grew from {memory[0] / 1e9:.2f} GB to at most "
        f"{max(memory) / 1e9:.2f} GB, and the run takes {disk / 1e9:.2f} GB on disk"
    )


if __name__ == "__main__":
    main()
