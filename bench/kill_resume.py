"""Kill a run at random moments, and check that it always resumes to the same bits.

    python -m bench.kill_resume [--kills 30] [--seed 0]

PPO and SAC train on Gymnasium's own Pendulum, on two workers, and save every few milliseconds.
Half of the kills wait until a file is being written. Each one sends SIGKILL to the caller, whose
workers must then die. The directory that each kill leaves is copied, resumed to the end and
compared with an unbroken run; the original goes on to the next kill. The exit status is 1 if any
copy differs or any process stays.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import gymnasium as gym
import psutil

import fnrl
import fnrl.experiment.train
from fnrl.experiment.checkpoints import last_checkpoint
from fnrl.experiment.files import UNFINISHED, read_tensors

STEPS_FOR_EACH_KILL = 128
SAVE_SECONDS = 0.005
COMMON = {"hidden": (16,), "num_envs": 2, "batch_size": 16, "normalize_obs": True}
VARIANTS = {
    "ppo": fnrl.PPO(**COMMON, rollout_steps=8, epochs=1),
    "sac": fnrl.SAC(**COMMON, train_freq=4, buffer_size=300),
}


def train(directory: Path, steps: int, workers: int = 1) -> fnrl.Run:
    env = partial(gym.make, "Pendulum-v1")
    return fnrl.train(
        VARIANTS, env, steps=steps, seeds=2, dir=directory, workers=workers, progress=False
    )


def results(run: fnrl.Run) -> dict[object, bytes]:
    """Every state, environment and random stream, with all episodes and scores."""
    assert run.dir
    found: dict[object, bytes] = {"episodes": run.episodes().to_csv().encode()}
    found["scores"] = run.scores().to_csv().encode()
    for shard in sorted((run.dir / "shards").iterdir()):
        checkpoint = last_checkpoint(shard)
        assert checkpoint
        for name, tensor in read_tensors(checkpoint.path).items():
            if not name.startswith("logbook"):  # sums of metrics, in the order of the saves
                found[shard.name, name] = tensor.numpy().tobytes()
    return found


def saved_steps(directory: Path) -> list[int]:
    """For each of the two shards."""
    names = [list(directory.glob(f"shards/000{n}/checkpoint-*.safetensors")) for n in (0, 1)]
    return [max((int(path.stem.split("-")[1]) for path in own), default=0) for own in names]


def unfinished_files(directory: Path) -> set[Path]:
    return set(directory.glob(f"shards/*/*{UNFINISHED}"))


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_once(directory: Path, steps: int, delay: float, in_write: bool) -> tuple[bool, int]:
    """Kill a run `delay` after its first save. Gives: was a file half written; processes left."""
    before, stale = saved_steps(directory), unfinished_files(directory)
    command = [sys.executable, "-m", "bench.kill_resume", "--victim", directory, str(steps)]
    with subprocess.Popen(command) as victim:
        while saved_steps(directory) == before and victim.poll() is None:
            time.sleep(0.002)
        if victim.poll() is not None:
            raise SystemExit(f"the run ended by itself, with status {victim.returncode}")
        family = psutil.Process(victim.pid).children(recursive=True)
        time.sleep(delay)
        while in_write and victim.poll() is None:
            if unfinished_files(directory) - stale:
                for process in family:  # a write is over sooner than a worker notices
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                break
        victim.kill()
    deadline = time.monotonic() + 10
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(unfinished_files(directory) - stale), sum(map(is_alive, family))


def main() -> int:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--victim", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.victim:
        fnrl.experiment.train.CHECKPOINT_SECONDS = SAVE_SECONDS
        train(Path(arguments.victim[0]), int(arguments.victim[1]), workers=2)
        return 0

    generator, steps = random.Random(arguments.seed), arguments.kills * STEPS_FOR_EACH_KILL
    totals = {"kills": arguments.kills, "during_a_write": 0, "same_bits": 0, "stray_processes": 0}
    with tempfile.TemporaryDirectory() as scratch:
        directory, copy = Path(scratch, "run"), Path(scratch, "copy")
        expected = results(train(Path(scratch, "unbroken"), steps))
        for kill in range(arguments.kills):
            if max(saved_steps(directory)) > steps // 2:  # so that a kill always finds it running
                shutil.rmtree(directory)
            torn, stray = kill_once(directory, steps, generator.uniform(0, 0.1), kill % 2 == 1)
            shutil.copytree(directory, copy)
            same = results(train(copy, steps)) == expected
            shutil.rmtree(copy)
            totals["during_a_write"] += torn
            totals["same_bits"] += same
            totals["stray_processes"] += stray
            print(
                f"kill {kill + 1}: saved at steps {saved_steps(directory)}"
                f"{', during a write' if torn else ''}: {'same bits' if same else 'DIFFERENT'}",
                flush=True,
            )
    print(json.dumps(totals))
    return int(totals["same_bits"] < arguments.kills or totals["stray_processes"] > 0)


if __name__ == "__main__":
    sys.exit(main())
