"""Turns rounds of speed figures into Markdown. A ratio is the median of the rounds' own ratios."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median

from bench.workloads import WORKLOADS

Rounds = Mapping[str, Sequence[Mapping[str, float]]]
AGAINST_REJAX = [name for name, workload in WORKLOADS.items() if "rejax" in workload.peers]
SIDES = ("fnrl", "rejax", "rejax-default", "sb3", "bare-env", "one-member")


def table(header: Sequence[str], rows: Iterator[Sequence[str]] | Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def middle(rounds: Rounds, measure: str, figure: str, over: str | None = None) -> float | None:
    found = [each for each in rounds.get(measure, ()) if figure in each]
    return median(each[figure] / (each[over] if over else 1) for each in found) if found else None


def share_of_peak(rounds: Rounds, name: str) -> float:
    return median(each["fnrl"] * each["flops"] / each["peak"] for each in rounds[name])


def verdict(meets: Callable[[float], bool], must: float, aim: float) -> str:
    return "aim met" if meets(aim) else "must met" if meets(must) else "MISSED"


def targets(rounds: Rounds) -> Iterator[Sequence[str]]:
    def row(label: str, value: float | None, must: float, aim: float, form: str) -> Iterator:
        if value is not None:
            compare = operator.le if "at most" in label else operator.ge
            result = verdict(lambda limit: compare(value, limit), must, aim)
            cells = (form.format(number) for number in (value, must, aim))
            yield label, *cells, "met" if must == aim and result != "MISSED" else result

    times, percent = "{:.3g}x", "{:.0%}"
    for name in filter(rounds.__contains__, AGAINST_REJAX):
        ratio, share = middle(rounds, name, "fnrl", "rejax"), share_of_peak(rounds, name)
        level = max((ratio >= 1.5) + (ratio >= 2.5), (share >= 0.55) + (share >= 0.7))
        yield (
            f"`{name}` against rejax, and of peak",
            f"{ratio:.2f}x, {share:.0%}",
            "1.5x or 55%",
            "2.5x or 70%",
            ("MISSED", "must met", "aim met")[level],
        )
    trpo = middle(rounds, "trpo-cartpole", "fnrl", "sb3")
    yield from row("`trpo-cartpole` against sb3-contrib", trpo, 4, 10, times)
    if "sac-wide" in rounds:
        yield from row(
            "`sac-wide`, of peak", share_of_peak(rounds, "sac-wide"), 0.45, 0.75, percent
        )
    cheetah = middle(rounds, "ppo-halfcheetah", "fnrl", "bare-env")
    yield from row("`ppo-halfcheetah`, of the bare environments", cheetah, 0.5, 0.75, percent)
    for name in WORKLOADS:
        one = middle(rounds, name, "one-member", "sb3")
        yield from row(f"One member against SB3, `{name}`", one, 2, 5, times)
    for name in AGAINST_REJAX:
        warm = middle(rounds, f"start {name}", "rejax cold", "warm")
        yield from row(f"Warm start, times faster than a cold rejax, `{name}`", warm, 1, 3, times)
        cold = middle(rounds, f"start {name}", "cold", "rejax cold")
        yield from row(f"Cold start over rejax's, at most, `{name}`", cold, 4, 1.5, times)
    new = middle(rounds, "recompilations", "new")
    yield from row(
        "Compilations for another `lr`, `steps` and 128 seeds, at most", new, 0, 0, "{:g}"
    )
    for size in ("members", "steps"):
        ratio = middle(rounds, "scaling", f"{size} seconds", "base seconds")
        yield from row(f"Time for ten times the {size}, at most", ratio, 11, 11, times)
    busy = middle(rounds, "busy", "busy", "alone")
    yield from row("Time beside one busy process, at most", busy, 2.2, 2.2, times)


def report(rounds: Rounds) -> str:
    def cell(measure: str, figure: str, form: str = "{:,.0f}") -> str:
        value = middle(rounds, measure, figure)
        return "" if value is None else form.format(value)

    measured = [name for name in WORKLOADS if name in rounds]
    rates = [
        (
            f"`{name}`",
            *(cell(name, side) for side in SIDES),
            f"{middle(rounds, name, 'peak') / 1e9:.0f}",
            " / ".join(
                filter(None, (cell(name, f"{side} MB") for side in ("fnrl", "rejax", "sb3")))
            ),
        )
        for name in measured
    ]
    starts = [
        (
            f"`{measure.removeprefix('start ')}`",
            *(cell(measure, x, "{:.1f}") for x in rounds[measure][0]),
        )
        for measure in rounds
        if measure.startswith("start ")
    ]
    sizes = [
        (size, cell("scaling", f"{size} seconds", "{:.1f}"), cell("scaling", f"{size} peak_rss_mb"))
        for size in ("base", "members", "steps")
        if "scaling" in rounds
    ]
    tables = (
        (("Measure", "Result", "Must", "Aim", ""), list(targets(rounds))),
        (("Member-steps/s", *SIDES, "Peak GFLOP/s", "MB a process: fnrl / rejax / SB3"), rates),
        (("Seconds to first update", "fnrl cold", "fnrl warm", "rejax cold"), starts),
        (("Ten times the", "Seconds", "Peak MB"), sizes),
    )
    return "\n\n".join(table(header, rows) for header, rows in tables if rows)
