"""The tables and pictures of the learning rows."""

import json
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import trim_mean

from bench.markdown import table
from bench.peers.protocol import ROOT

Result = dict[str, Any]
RESULTS = ROOT / "bench" / "results" / "learning"
PEERS = ROOT / "bench" / "results" / "peer_learning.json"
IMAGES = ROOT / "docs" / "images"
# CleanRL's published training returns of ppo_continuous_action.py, on the v4 tasks.
PUBLISHED = {
    "ppo-halfcheetah": 1443.0,
    "ppo-hopper": 2383.0,
    "ppo-walker2d": 2288.0,
    "ppo-humanoid": 716.0,
}
SHARE_OF_GAIN = 0.85  # of a peer's gain over a random policy


def settings_json(algo: Any) -> str:
    """A function is written as its name, and another object as its `repr`."""
    return json.dumps(algo.settings(), default=lambda x: getattr(x, "__name__", None) or repr(x))


def peer_results() -> dict[str, Any]:
    peers = json.loads(PEERS.read_text())
    return peers | {"trpo-wide-hopper": peers["trpo-hopper"]}


def compared(name: str, result: Result) -> tuple[list[float], list[float], float]:
    """For a row with a peer: our seeds' figures, the peer's, and the IQM that ours should reach.

    A published training return is compared with ours over the last tenth of training.
    """
    peers = peer_results()
    floor = next(row["random_return"] for row in peers.values() if row["env"] == result["env"])
    if name in PUBLISHED:
        curves = np.array(result["curves"], float)
        ours, theirs = curves[:, -curves.shape[1] // 10 :].mean(1).tolist(), [PUBLISHED[name]]
    else:
        ours, theirs = result["scores"], [seed["score"] for seed in peers[name]["seeds"].values()]
    return ours, theirs, floor + SHARE_OF_GAIN * (iqm_of(theirs) - floor)


def iqm_of(scores: list[float]) -> float:
    """A diverged member has no score, and counts as the worst."""
    return trim_mean(np.nan_to_num(scores, nan=-np.inf), 0.25)


def iqm(result: Result) -> float:
    return iqm_of(result["scores"])


def reached(name: str, result: Result) -> bool:
    if result["reach"] is not None:
        return iqm(result) >= result["reach"]
    ours, _, target = compared(name, result)
    return iqm_of(ours) >= target


def tables(results: dict[str, Result]) -> str:
    def shown(value: float) -> str:
        return f"{value:.{int(abs(value) < 100)}f}"

    def listed(values: list[float]) -> str:
        each = f" ({', '.join(map(shown, values))})" if len(values) > 1 else ""
        return f"{shown(iqm_of(values))}{each}"

    classic, mujoco = [], []
    for name, result in results.items():
        start = f"`{name}`", result["env"], f"{result['steps']:,}"
        verdict = "reached" if reached(name, result) else "MISSED"
        if result["reach"] is None:
            ours, theirs, target = compared(name, result)
            mujoco.append((*start, listed(ours), listed(theirs), shown(target), verdict))
        else:
            spread = f"{min(result['scores']):.0f} to {max(result['scores']):.0f}"
            classic.append((*start, f"{iqm(result):.1f}", spread, str(result["reach"]), verdict))
    first = "Row", "Environment", "Steps"
    groups = (
        ((*first, "IQM", "Seeds' range", "Reach", ""), classic),
        ((*first, "fnrl: IQM (seeds)", "Peer: IQM (seeds)", "Reach", ""), mujoco),
    )
    return "\n\n".join(table(header, rows) for header, rows in groups if rows)


def draw(results: dict[str, Result]) -> None:
    """A thin line for each seed's training return. A peer's seeds are grey."""
    for group, is_classic, columns in (("classic", True, 5), ("peers", False, 4)):
        own = {n: r for n, r in results.items() if (r["reach"] is not None) == is_classic}
        if not own:
            continue
        rows = math.ceil(len(own) / columns)
        figure = Figure(figsize=(12, (2.1 if is_classic else 3) * rows), layout="constrained")
        for number, (name, result) in enumerate(own.items(), 1):
            axes, curves = (
                figure.add_subplot(rows, columns, number),
                np.array(result["curves"], float),
            )
            steps = np.linspace(0, result["steps"] / 1000, curves.shape[1] + 1)[1:]
            peer_seeds = peer_results().get(name, {}).get("seeds", {})
            for curve in (seed["curve"] for seed in peer_seeds.values()):
                axes.plot(np.divide(curve["steps"], 1000), curve["returns"], color="0.65", lw=1)
            axes.plot(steps, curves.T, color="#0072B2", lw=1, alpha=0.35 if is_classic else 0.9)
            if name in PUBLISHED:
                axes.axhline(PUBLISHED[name], color="0.5", linestyle="--")
            axes.set_title(name, fontsize=10)
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
        figure.supxlabel("thousands of steps", fontsize=10)
        figure.supylabel("training return", fontsize=10)
        figure.savefig(IMAGES / f"learning-{group}.png", dpi=90)
