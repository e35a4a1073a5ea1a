"""Runs the steps one after another, each within its time, and saves the results after each."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.gpu.report import RESULTS, table
from bench.gpu.steps import Step, steps_on
from bench.machine import describe_machine
from bench.peers.protocol import ROOT

ALL_SECONDS, STEP_SECONDS = 24 * 60, 9 * 60  # a minute of the 25 is left for installing
KEPT_SECONDS = 60  # for each later step
GRACE_SECONDS = 10  # in which an interrupted pytest says what has failed


def run_steps(steps: dict[str, Step], device: str, path: Path) -> bool:
    """Whether all have passed. The file keeps what it has of other steps and devices."""
    results = json.loads(path.read_text()) if path.exists() else {}
    end, machine = time.monotonic() + ALL_SECONDS, describe(device)
    for done, (name, step) in enumerate(steps.items(), 1):
        left = end - time.monotonic() - KEPT_SECONDS * (len(steps) - done)
        found = run_step(step, min(STEP_SECONDS, left))
        results.setdefault(device, {})[name] = found | {"machine": machine}
        path.write_text(json.dumps(results, indent=1) + "\n")
        print(f"== {name} on {device}, {found['seconds']} s: {found['verdict']}", flush=True)
    print(table({device: results[device]}))
    return all(results[device][name]["verdict"] == "passed" for name in steps)


def run_step(step: Step, seconds: float) -> dict[str, Any]:
    start, found = time.monotonic(), dict[str, Any](what=step.what, verdict="passed")
    for command in step.commands:
        status, lines = run_module(command, start + seconds - GRACE_SECONDS - time.monotonic())
        if status != 0:
            found["verdict"] = "ran out of time" if status is None else "failed"
        for line in lines:
            if line.startswith(('{"fnrl"', '{"rejax"')):
                found |= json.loads(line)
            elif line.startswith(("FAILED ", "ERROR ")):
                found.setdefault("failures", []).append(line.split(" - ")[0])
    return found | {"seconds": round(time.monotonic() - start)}


def run_module(command: list[str], seconds: float) -> tuple[int | None, list[str]]:
    """Its status, or None if it ran out of time, and its output. Nothing of it stays running."""
    # A test has one core, so it needs no pool of compilers.
    env = os.environ | ({"TORCHINDUCTOR_COMPILE_THREADS": "1"} if command[0] == "pytest" else {})
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        words = [sys.executable, "-u", "-m", *command]
        process = subprocess.Popen(words, stdout=output, cwd=ROOT, env=env, start_new_session=True)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
            os.killpg(process.pid, signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        print(text := output.read(), end="", flush=True)
    return status, text.splitlines()


def describe(device: str) -> str:
    if device == "cpu":
        return describe_machine()
    # In another process, since a CUDA context here would hold memory all along.
    ask = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    return f"{subprocess.check_output(ask, text=True).strip()}; {describe_machine()}"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the JSON file")
    given = parser.parse_args()
    steps = steps_on(given.device)
    for name in sorted({*given.steps} - steps.keys()):
        parser.error(f"there is no step {name}; choose from {', '.join(steps)}")
    chosen = {name: steps[name] for name in given.steps or steps}
    given.results.parent.mkdir(parents=True, exist_ok=True)
    sys.exit(not run_steps(chosen, given.device, given.results))


if __name__ == "__main__":
    main()
