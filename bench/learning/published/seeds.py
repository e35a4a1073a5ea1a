"""Trains one seed of a row on one core, and saves what it gave."""

import json
import time
import zlib
from pathlib import Path
from typing import Any

import fnrl
from bench.learning.published.rows import ROWS
from bench.learning.report import settings_json
from bench.machine import describe_machine
from bench.peers.protocol import ROOT

RESULTS = ROOT / "bench" / "results" / "published"
TRAINING_POINTS = 50


def result_path(name: str, seed: int) -> Path:
    return RESULTS / name / f"seed-{seed}.json"


def saved(name: str) -> list[dict[str, Any]]:
    """The row's seeds that have ended."""
    paths = (result_path(name, seed) for seed in ROWS[name].seeds)
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def train_seed(name: str, seed: int, precision: str) -> None:
    """Give it a process of its own, since it counts the process's time."""
    row, algo = ROWS[name], ROWS[name].algorithm()
    settings = settings_json(algo)
    stem = f"{name}-{precision}-{zlib.crc32(settings.encode()):08x}-seed-{seed}"
    directory = ROOT / "runs" / "bench" / "published" / stem
    clock = directory.with_suffix(".seconds")  # so that a resumed run counts its earlier time
    clock.parent.mkdir(parents=True, exist_ok=True)
    earlier = float(clock.read_text()) if clock.exists() and directory.exists() else 0.0
    run = fnrl.train(
        algo,
        row.env,
        steps=row.steps,
        seeds=[seed],
        eval_every=row.eval_every,
        precision=precision,
        dir=directory,
        workers=1,
        callback=lambda _: clock.write_text(f"{earlier + time.process_time():.0f}"),
    )
    result = {
        "seed": seed,
        "score": round(float(run.scores()["score"].iloc[0]), 1),
        "cpu_seconds": round(earlier + time.process_time()),
        "precision": precision,
        "machine": describe_machine(),
        "settings": json.loads(settings),
        **curves(run, row.steps),
    }
    result_path(name, seed).parent.mkdir(parents=True, exist_ok=True)
    result_path(name, seed).write_text(json.dumps(result) + "\n")


def curves(run: fnrl.Run, steps: int) -> dict[str, dict[int, float]]:
    """By step: the greedy return, and the mean training return of the episodes just before it."""
    episodes, width = run.episodes(), steps // TRAINING_POINTS
    ends = (-(-episodes["step"] // width) * width).clip(upper=steps)
    return {
        "evaluation": run.dataframe()
        .set_index("step")["eval_return"]
        .dropna()
        .astype(float)
        .round(1)
        .to_dict(),
        "training": episodes["return"].groupby(ends).mean().astype(float).round(1).to_dict(),
    }
