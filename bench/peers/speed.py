"""Measures one peer on one workload: `python -m bench.peers.speed PEER WORKLOAD`."""

import argparse
import sys
from pathlib import Path

from bench.peers.environments import python_for
from bench.peers.protocol import Side, alone, cores, share
from bench.speed.workloads import WORKLOADS

PEERS = ("rejax", "rejax-default", "sbx", "sb3", "plain", "bare-env", "bare-mujoco", "limit")


def peer_side(peer: str, workload: str, jax_cache: Path | None = None) -> Side:
    """Gives `peer` every core that this process may use.

    `rejax` divides the members among pinned processes, and `rejax-default` keeps them in one
    unpinned process. `sbx`, `sb3` and `plain` train one member on each core. `limit` counts
    FLOP/s, and it ignores the workload. `jax_cache` is a directory that keeps rejax's compiled
    code: an empty one, or none, gives a cold start.
    """
    members = WORKLOADS[workload].members
    if peer != "limit" and peer not in WORKLOADS[workload].peers:
        raise ValueError(f"{workload} has no peer {peer}; use one of {WORKLOADS[workload].peers}")
    one_each = [1] * len(cores())
    if peer == "limit":
        return Side(sys.executable, "bench.peers.limit_worker", workload, one_each)
    if peer in ("bare-env", "bare-mujoco"):
        module = f"bench.peers.{peer.replace('-', '_')}_worker"
        return Side(sys.executable, module, workload, share(members))
    if peer == "plain":
        return Side(sys.executable, "bench.peers.plain_worker", workload, one_each)
    if peer == "sb3":
        return Side(python_for("sb3"), "bench.peers.sb3_worker", workload, one_each)
    if peer == "sbx":
        env = {"JAX_PLATFORMS": "cpu"}
        return Side(python_for("sbx"), "bench.peers.sbx_worker", workload, one_each, env=env)
    env = {
        "JAX_PLATFORMS": "cpu",
        "PYTHONWARNINGS": "ignore:Explicitly requested dtype",  # gymnax asks for int64 actions
        "JAX_COMPILATION_CACHE_DIR": str(jax_cache.resolve()) if jax_cache else "",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    pinned = peer == "rejax"
    shares = share(members) if pinned else [members]
    module = "bench.peers.rejax_worker"
    return Side(python_for("rejax"), module, workload, shares, pinned=pinned, env=env)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--window", type=float, default=3.0, help="seconds to time for")
    parser.add_argument("--jax-cache", type=Path, help="a directory for rejax's compiled code")
    arguments = parser.parse_args()
    result = alone(
        peer_side(arguments.peer, arguments.workload, arguments.jax_cache), arguments.window
    )
    print(
        f"{result.rate:,.0f} {'FLOP' if arguments.peer == 'limit' else 'member-steps'}/s, "
        f"start-up {result.startup_seconds:.1f} s, peak {result.peak_rss_mb:.0f} MB a process"
    )
