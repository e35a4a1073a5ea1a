"""What `fnrl.profile` found, and its forms as text, JSON and a plot."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from fnrl.core.errors import FnrlError
from fnrl.experiment.store.files import write_record
from fnrl.experiment.text import aligned, counted
from fnrl.experiment.tools.profiling.change import ProfileChange, change_between
from fnrl.experiment.tools.profiling.timing import LineProfile, Timing, microseconds, printable

FORMAT = 1
BUSY = 0.75  # of the rate that the time by line implies, which leaves out waits for a core
LEAST_SHOWN = {True: 0.001, False: 0.01}  # a printed line's share, if it is the user's and if not


@dataclass(frozen=True)
class PhaseProfile:
    """One compiled phase. `share` is of all the time.

    Its `backend` is "kernel" for fnrl's own C++. If it is "inductor", `fallback` says why.
    """

    name: str
    backend: str
    share: float
    flops_per_second: float
    fallback: str | None


@dataclass(frozen=True, repr=False)
class Profile(Timing):
    """Measurements on one core, or one GPU. Rates are member-steps a second.

    Attributes:
        rates: `eager` is one member without vmap; `vmapped` and `compiled` have all `members`.
        cold_seconds: tracing and building every phase with an empty cache.
        warm_seconds: the same once they are cached.
        split: the shares of time for `acting`, `environment`, `update` and `other`.
        phases: a `PhaseProfile` for each.
        flops_per_step: of matrix products, for one step of one member.
        share_of_peak: the share of `peak_flops` that those products reach.
        peak_flops: the rate of float32 multiply-adds alone, or of a large phase if that is higher.
            On a GPU it is that of a large product.
        peak_bandwidth: bytes a second that a CPU loads and stores in its nearest cache.
        peak_memory: in bytes; the process's on a CPU, and torch's allocations on a GPU.
        scaling: the compiled rate for each number of members.
        change: from what it was profiled `against`, if anything.
    """

    rates: dict[str, float]
    cold_seconds: float
    warm_seconds: float
    split: dict[str, float]
    phases: list[PhaseProfile]
    flops_per_step: float
    peak_flops: float
    peak_bandwidth: float | None
    peak_memory: int
    scaling: dict[int, float]
    change: ProfileChange | None

    @property
    def share_of_peak(self) -> float:
        return self.rates["compiled"] * self.flops_per_step / self.peak_flops

    def against(self, earlier: "Profile") -> ProfileChange:
        """What has changed since another profile, allowing for drift between the two."""
        if not isinstance(earlier, Profile):
            raise FnrlError(
                f"against takes a profile, as fnrl.load_profile gives one; got {earlier!r:.80}"
            )
        return change_between(earlier, self, interleaved=False)

    def __repr__(self) -> str:
        eager, width = self.rates["eager"], max(len(phase.name) for phase in self.phases)
        lines = [f"{self.algorithm} on {self.env}, {self.members} members, {self.device}", ""]
        lines += [
            f"{way:<10}{rate:>14,.0f} member-steps/s {rate / eager:>8.1f}x"
            for way, rate in self.rates.items()
        ]
        lines += [
            "",
            f"compiling  {self.cold_seconds:.1f} s cold, {self.warm_seconds:.1f} s warm",
            "time       " + ", ".join(f"{part} {share:.0%}" for part, share in self.split.items()),
            f"work       {self.flops_per_step:,.0f} FLOPs a member-step, "
            f"{self.share_of_peak:.0%} of the {self.peak_flops / 1e9:,.0f} GFLOP/s peak",
            f"memory     {self.peak_memory / 1e6:,.0f} MB at most",
            "scaling    " + ", ".join(f"{n}: {rate:,.0f}/s" for n, rate in self.scaling.items()),
            "",
            f"{'phase':<{width}}  time  GFLOP/s  backend",
        ]
        lines += [
            f"{phase.name:<{width}}  {phase.share:>4.0%}  {phase.flops_per_second / 1e9:>7.1f}  "
            + phase.backend
            + (f" ({phase.fallback})" if phase.fallback else "")
            for phase in self.phases
        ]
        lines += ["", *self._line_table()]
        if self.rates["compiled"] * sum(line.seconds for line in self.lines) < BUSY:
            lines += ["", "The machine was busy, which lowers the rates at the top."]
        text = printable(lines)
        return f"{text}\n\n{self.change}" if self.change else text

    def _line_table(self) -> list[str]:
        """Each phase that has a line worth showing, and what is left of the others."""
        shown = [line for line in self.lines if line.share >= LEAST_SHOWN[line.is_yours]]
        rows: list[tuple[str, ...]] = [("time", "us", "FLOPs", "bytes", "limit", "line")]
        titles, left = {}, [line for line in self.lines if line not in shown]
        shares: dict[str, float] = defaultdict(float)
        for line in self.lines:
            shares[line.phase] += line.share
        for phase in sorted({line.phase for line in shown}, key=lambda name: -shares[name]):
            titles[len(rows)] = phase
            rows += [_cells(line) for line in shown if line.phase == phase]
            rows += _rest([line for line in left if line.phase == phase])
        if rest := _rest([line for line in left if line.phase not in titles.values()]):
            titles[len(rows)] = "other phases"
        table = ["by line, for one member-step (* is yours; ~ is mostly a share of fused loops)"]
        for number, row in enumerate(aligned(rows + rest)):
            table += [titles[number], row] if number in titles else [row]
        return table

    def save_json(self, path: str | Path) -> None:
        """`fnrl.load_profile` reads it back. It holds the text of your lines."""
        if (target := Path(path).resolve()).exists() and not target.is_file():
            raise FnrlError(f"cannot save a profile to {path}; name an ordinary file")
        record = {"format": FORMAT, **asdict(self), "share_of_peak": self.share_of_peak}
        write_record(target, record | {"scaling": {str(n): x for n, x in self.scaling.items()}})

    def save_plot(self, path: str | Path) -> None:
        """Write a PNG of the rate against the number of members."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6.5, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(list(self.scaling), list(self.scaling.values()), "o-", label="compiled")
        axes.plot(self.members, self.rates["vmapped"], "s", label="vmapped")
        axes.plot(1, self.rates["eager"], "^", label="eager")
        axes.set(xscale="log", yscale="log", xlabel="members", ylabel="member-steps a second")
        axes.set_xticks(list(self.scaling), [str(members) for members in self.scaling])
        axes.set_xticks([], minor=True)
        axes.set_title(f"{self.algorithm} on {self.env}, {self.device}", parse_math=False)
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, format="png", dpi=130)


def _cells(line: LineProfile) -> tuple[str, ...]:
    limit = "" if line.share_of_limit is None else f"{line.share_of_limit:4.0%}"
    is_counted = line.bytes and line.flops is not None
    amounts = (f"{amount:,.0f}" if is_counted else "" for amount in (line.flops, line.bytes))
    source = f"{'*' * line.is_yours}{line.place}  {line.text:.80}".strip()
    share = f"{line.share:5.1%}{'~' * (line.fused > 0.5)}"
    return share, microseconds(line.seconds), *amounts, limit, source


def _rest(lines: list[LineProfile]) -> list[tuple[str, ...]]:
    share, seconds = sum(line.share for line in lines), sum(line.seconds for line in lines)
    row = f"{share:5.1%}", microseconds(seconds), "", "", "", counted(len(lines), "other line")
    return [row] if lines else []
