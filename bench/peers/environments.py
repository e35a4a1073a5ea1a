"""Installs the peers, pinned, under `.venvs/`: `python -m bench.peers.environments`."""

import argparse
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from bench.peers.protocol import ROOT


@dataclass(frozen=True)
class Environment:
    """The arguments of each `pip install`, in order, and whether fnrl's packages are visible."""

    installs: tuple[str, ...]
    sees_project: bool


ENVIRONMENTS = {
    # Seeing the project's packages gives both sides the same torch, Gymnasium and MuJoCo.
    "sb3": Environment(("stable-baselines3==2.9.2 sb3-contrib==2.9.2",), sees_project=True),
    "sbx": Environment(
        (
            "sbx-rl==0.28.0 stable-baselines3==2.9.2 jax==0.10.2 jaxlib==0.10.2 flax==0.12.8"
            " optax==0.2.9 tfp-nightly==0.26.0.dev20261216",
        ),
        sees_project=True,
    ),
    # gymnax's own pins conflict with this JAX, so what it and rejax import is listed here.
    "rejax": Environment(
        (
            "jax==0.10.2 jaxlib==0.10.2 flax==0.12.8 optax==0.2.9 chex==0.1.92 distrax==0.1.9"
            " gymnasium==1.3.0 matplotlib==3.11.2 seaborn==0.13.2",
            "--no-deps rejax==0.1.3 gymnax==0.0.9",
        ),
        sees_project=False,
    ),
}


def python_for(name: str) -> Path:
    """The interpreter of a peer's environment, which is built first if missing or out of date."""
    environment = ENVIRONMENTS[name]
    directory = ROOT / ".venvs" / name
    stamp = directory / "installed.txt"
    recipe = f"{environment}\n{sys.prefix}\n"
    directory.parent.mkdir(exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not stamp.exists() or stamp.read_text() != recipe:
            print(f"Installing {name} into {directory}", file=sys.stderr)
            _build(environment, directory)
            stamp.write_text(recipe)
    return directory / "bin" / "python"


def _build(environment: Environment, directory: Path) -> None:
    venv.create(directory, clear=True, symlinks=True, with_pip=True)
    visible = [str(ROOT)]
    if environment.sees_project:
        visible.append(sysconfig.get_path("purelib"))
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    (packages / "project.pth").write_text("\n".join(visible) + "\n")
    pip = [directory / "bin" / "python", "-m", "pip", "install", "--quiet"]
    for arguments in environment.installs:
        subprocess.run([*pip, "-c", ROOT / "constraints.txt", *arguments.split()], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=ENVIRONMENTS, help="default: every peer")
    only = parser.parse_args().only
    for peer in [only] if only else ENVIRONMENTS:
        print(python_for(peer))
