"""Writes the table of `docs/gpu.md` from the saved results: `python -m bench.gpu.report`."""

import json
from typing import Any

from bench import markdown
from bench.gpu.steps import steps_on
from bench.peers.protocol import ROOT

RESULTS, PAGE = ROOT / "bench" / "results" / "gpu.json", ROOT / "docs" / "gpu.md"


def table(results: dict[str, Any]) -> str:
    """Of a GPU's steps, if any. A rehearsal's rates say nothing of a GPU, and are left out."""
    on_gpu = "cuda" in results
    saved = results["cuda" if on_gpu else "cpu"]
    order = [*steps_on("cpu")]
    steps = sorted(saved.items(), key=lambda item: (*order, item[0]).index(item[0]))
    header = ["Step", "What it runs", "Result", "Seconds"]
    header += ["Member-steps/s", "Start-up, s", "rejax, member-steps/s"] * on_gpu
    rows = [
        [f"`{name}`", step["what"], step["verdict"], str(step["seconds"]), *_figures(step) * on_gpu]
        for name, step in steps
    ]
    machines = " And on ".join(dict.fromkeys(f"{step['machine']}." for _, step in steps))
    title = "Measured on" if on_gpu else "No GPU has run these. This is a rehearsal, on"
    return f"{title} {machines}\n\n{markdown.table(header, rows)}"


def _figures(step: dict[str, Any]) -> list[str]:
    cells = [("fnrl", "rate"), ("fnrl", "start_up"), ("rejax", "rate")]
    return [f"{step[side][key]:,.0f}" if side in step else "" for side, key in cells]


if __name__ == "__main__":
    markdown.write_section(PAGE, "bench.gpu.report", table(json.loads(RESULTS.read_text())))
