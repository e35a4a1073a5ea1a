"""What `fnrl.profile` found, and its forms as text, JSON and a plot."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class PhaseProfile:
    """One compiled phase. `share` is of all the time, and `fallback` says why it is not native."""

    name: str
    backend: str
    share: float
    flops_per_second: float
    fallback: str | None


@dataclass(frozen=True, repr=False)
class Profile:
    """Measurements on one core, or one GPU. Rates are member-steps a second.

    Attributes:
        rates: `eager` is one member without vmap; `vmapped` and `compiled` have all `members`.
        cold_seconds: tracing and building every phase with an empty cache.
        warm_seconds: the same once they are cached.
        split: the shares of time for `acting`, `environment`, `update` and `other`.
        flops_per_step: of matrix products, for one step of one member.
        peak_flops: the best rate seen here, in a large float32 product or in any phase.
        peak_memory: in bytes; the process's on a CPU, and torch's allocations on a GPU.
        scaling: the compiled rate for each number of members.
    """

    algorithm: str
    env: str
    device: str
    members: int
    rates: dict[str, float]
    cold_seconds: float
    warm_seconds: float
    split: dict[str, float]
    phases: list[PhaseProfile]
    flops_per_step: float
    peak_flops: float
    peak_memory: int
    scaling: dict[int, float]

    @property
    def share_of_peak(self) -> float:
        return self.rates["compiled"] * self.flops_per_step / self.peak_flops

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
        return "\n".join(lines)

    def save_json(self, path: str | Path) -> None:
        record = asdict(self) | {"share_of_peak": self.share_of_peak}
        Path(path).write_text(json.dumps(record, indent=2) + "\n", "utf-8")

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
