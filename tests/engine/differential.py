"""Runs a seeded random program compiled and under eager `vmap`, and compares the results."""

import random
import warnings

import torch

from fnrl.core.tree import leaves, named_leaves, tree_map
from fnrl.engine.calls import make_call
from fnrl.engine.eager import Eager
from tests.engine.moves import EVERY_MOVE, Pool

SMALL, LARGE = [1, 2, 3, 4, 5, 7, 8, 9], [15, 16, 17, 31, 33, 64, 65, 100, 127, 129, 257, 300]
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}  # times a tensor's largest entry, or 1
CARRIED, NUDGES = 5, 12


class Program:
    """A phase, its inputs, and a way to call it. `log` lists the moves of its last run."""

    def __init__(self, seed):
        self.seed, self.log, choose = seed, [], random.Random(f"form {seed}")
        self.dtype = choose.choice(list(TOLERANCE))
        self.members, self.moves = choose.randint(1, 3), choose.randint(5, 14)
        self.mode = choose.choice(["call", "step", "scan", "repeat"])
        self.masked = self.mode != "call" and self.members > 1 and choose.random() < 0.4
        self.layout = choose.choice(["dense", "dense", "aliased", "strided"])
        a, b = choose.choice(LARGE), choose.choice(SMALL + LARGE[:8])
        a, b, c = choose.sample([a, b, choose.choice(SMALL)], 3)
        whole = choose.choice([torch.int64, torch.int32, torch.uint8])
        carried = [((a, b), self.dtype)] * 2 + [((a,), whole), ((b, c), torch.bool)]
        carried += [(choose.choice([(c, c), (b,), (a, b)]), self.dtype)]
        fixed = [((a, c), torch.int64), ((), self.dtype), ((b, c), self.dtype)]
        fixed += [((min(c, 3), b, min(a, 33)), self.dtype)]
        self._forms = carried + fixed + [((2, c, a), self.dtype)]

    def inputs(self, nudge=0):
        """The carry, the fixed arguments and two rows to scan. `nudge` moves their last digits."""
        generator = torch.Generator().manual_seed(self.seed)
        noise, tensors = torch.Generator().manual_seed(nudge), []
        for shape, dtype in self._forms:
            x = torch.randn(self.members, *shape, 2, generator=generator, dtype=self.dtype)
            if dtype.is_floating_point:
                wobble = torch.randn(x.shape, generator=noise, dtype=dtype)
                x = x * (1 + bool(nudge) * 8 * torch.finfo(dtype).eps * wobble)
            else:
                x = x > 0 if dtype == torch.bool else (x * 9).long().to(dtype)
            tensors.append(x[..., 0] if self.layout == "strided" else x[..., 0].contiguous())
        if self.layout == "aliased":
            tensors[1] = tensors[0]
        return tensors[:CARRIED], tensors[CARRIED:-1], tensors[-1]

    def phase(self, carry, *rest):
        self.log.clear()
        pool = Pool(self.seed, [*leaves(rest), *carry], self.log).grow(EVERY_MOVE, self.moves)
        made = pool.tensors[len(carry) + len(leaves(rest)) :]
        # A new value is often an old one: of this leaf, of another, or a view of one.
        moved = [pool.shaped(x.shape, x.dtype) for x in carry]
        return moved, [*made[-2:], *pool.random.sample(made, len(made) // 2), pool.pick()]

    def run(self, call, nudge=0):
        carry, fixed, rows = self.inputs(nudge)
        where = torch.arange(self.members) != 1 if self.masked else None
        if self.mode == "call":
            result = call(self.phase, carry, rows[:, 0], fixed)
        elif self.mode == "step":
            result = call.step(self.phase, carry, rows[:, 0], fixed, where=where)
        else:
            result = call.scan(
                self.phase, carry, rows if self.mode == "scan" else 2, fixed, where=where
            )
        return named_leaves({"result": result, "arguments": (fixed, rows)})


def check(seed, compile=True):
    """How a program fared. A wrong value raises an `AssertionError`, and a fallback its warning.

    Returns:
        "equal"; "refused" if eager torch cannot run it; or "unstable" if it differs, but by no
        more than eager results do among themselves when the inputs' last digits change, as they
        do where a comparison is nearly a tie.
    """
    program = Program(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = tree_map(torch.clone, program.run(Eager()))
        except (RuntimeError, NotImplementedError):
            return "refused"
        call = make_call(compile)
        warnings.filterwarnings("error", ".*goes through torch.compile")
        gaps = _gaps(program.run(call), expected)
        wrong = {name: gap for name, gap in gaps.items() if gap > TOLERANCE[program.dtype]}
        if not wrong:
            return "equal"
        nudged = [_gaps(program.run(Eager(), 1 + i), expected) for i in range(NUDGES)]
    for name, gap in wrong.items():
        assert gap <= 2 * max(each[name] for each in nudged), "\n".join(
            [f"program {seed} ({program.mode}): {name} is off by {gap:.3g}", *program.log]
        )
    return "unstable"


def _gaps(actual, expected):
    gaps = {}
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        same = (got == wanted) | (got.isnan() & wanted.isnan())
        gap = (got.double() - wanted.double()).abs().nan_to_num(1e9, 1e9).masked_fill(same, 0)
        scale = wanted.nan_to_num(0, 0, 0).abs().max() if wanted.is_floating_point() else 1
        gaps[name] = float(gap.max() / max(scale, 1))
    return gaps
