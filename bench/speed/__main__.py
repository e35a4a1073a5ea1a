"""Times fnrl against its peers, interleaved, and prints the tables. Run nothing else beside it.

    python -m bench.speed            everything, three rounds; saved to bench/results/speed.json
    python -m bench.speed --quick    ppo-cartpole and sac-pendulum, one round; not saved

The peers are installed under `.venvs/` on first use. Linux only.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial

from bench.machine import describe_machine
from bench.peers.protocol import ROOT
from bench.speed import measures
from bench.speed.tables import report
from bench.speed.workloads import COLD_STARTS, WORKLOADS

RESULTS = ROOT / "bench" / "results" / "speed.json"
HEADLINE = ("ppo-cartpole", "sac-pendulum")
ONCE = {
    "scaling": measures.scaling,
    "busy": measures.beside_a_busy_process,
    "recompilations": measures.recompilations,
}


def plan(window: float, first_round: bool) -> dict[str, Callable[[], measures.Figures]]:
    """Only the first round times rejax's default form, and the measures in `ONCE`."""
    extras = {"one-member", "rejax-default"} if first_round else {"one-member"}
    return {
        **{name: partial(measures.steady_state, name, window, extras) for name in WORKLOADS},
        "start ppo-cartpole": partial(measures.start_up, "ppo-cartpole"),
        **{f"start {name}": partial(measures.start_on_one_core, name) for name in COLD_STARTS},
        **{f"again {name}": partial(measures.second_train, name) for name in HEADLINE},
        **(ONCE if first_round else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--only", nargs="+", choices=plan(0, True), help="measure just these again")
    parser.add_argument("--rounds", type=int, default=3, help="0 prints the saved results")
    parser.add_argument("--window", type=float, default=2.0, help="seconds of each steady state")
    arguments = parser.parse_args()
    chosen = HEADLINE if arguments.quick else arguments.only
    keep = RESULTS.exists() and not arguments.quick and (chosen or not arguments.rounds)
    results = json.loads(RESULTS.read_text()) if keep else {"rounds": {}, "machines": {}}
    for number in range(1 if arguments.quick else arguments.rounds):
        for name, run in plan(arguments.window, number == 0).items():
            if chosen and name not in chosen:
                continue
            figures = {figure: round(value, 3) for figure, value in run().items()}
            print(f"round {number + 1}, {name}: {figures}", file=sys.stderr, flush=True)
            results["rounds"][name] = [*results["rounds"].get(name, [])[:number], figures]
            results["machines"][name] = describe_machine()
            if not arguments.quick:
                RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    for machine in dict.fromkeys(results["machines"].values()):
        own = {n: x for n, x in results["rounds"].items() if results["machines"][n] == machine}
        print(f"{machine}\n\n{report(own)}\n")


if __name__ == "__main__":
    main()
