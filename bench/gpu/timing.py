"""Times one side of a workload by the peers' protocol, and prints its figures as a line of JSON.

python -m bench.gpu.timing ppo-cartpole 2048 cuda fnrl
"""

import json
import sys
from importlib.util import find_spec

from bench.peers.protocol import Side, alone

SECONDS = 6
WORKERS = {"fnrl": "bench.speed.fnrl_worker", "rejax": "bench.peers.rejax_worker"}


def main(workload: str, members: str, device: str, side: str) -> None:
    """rejax runs in this Python's own JAX. On a GPU it keeps JAX's default, which is TF32."""
    if side == "rejax" and not find_spec("jax"):
        print("rejax is not timed, since this Python has no JAX")
        return
    env = {"JAX_PLATFORMS": device, "PYTHONWARNINGS": "ignore:Explicitly requested dtype"}
    job = Side(sys.executable, WORKERS[side], workload, [int(members)], False, env, device)
    found = alone(job, SECONDS)
    figures = {"rate": round(found.rate), "start_up": round(found.startup_seconds, 1)}
    print(json.dumps({side: figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
