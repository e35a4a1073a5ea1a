"""A phase as a function of flat tensors, and the errors for one that breaks the rules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from fnrl.core.call import Scattering, Where
from fnrl.core.checks import Checks
from fnrl.core.errors import FnrlError
from fnrl.core.guards import checked
from fnrl.core.tree import Structure, flatten, named_leaves
from fnrl.core.user_code import user_line
from fnrl.engine.precision import current_precision, rounding
from fnrl.engine.watcher import CHANGES_INPUT
from fnrl.nets.scan import CLOSES_OVER, Body

Mode = Literal["call", "step", "scan", "repeat"]
Runner = Callable[[list[Tensor], Where], tuple[list[Tensor] | None, list[Tensor]]]
"""From inputs and a mask to the new carry (None if it was updated in place) and the outputs."""

_LEAVES_TORCH = "takes a tensor's data out of torch (to NumPy or a list); use torch functions"
_READS_VALUE = "branches on a tensor or reads its value; use torch.where for `if`, and no .item()"
_SHAPED_BY_VALUES = (
    "makes a shape that depends on a tensor's values, as x[mask] does; use torch.where, "
    "or weigh by the mask"
)
_UNTRACEABLE = {
    "data-dependent control flow": _READS_VALUE,
    ".item()": _READS_VALUE,
    "mutate a captured Tensor": CHANGES_INPUT,
    "data pointer": _LEAVES_TORCH,
    "tensor to numpy": _LEAVES_TORCH,
    "_local_scalar_dense": _READS_VALUE,
    "aten.equal": _READS_VALUE,
    "dynamic shape": _SHAPED_BY_VALUES,
    "aten.nonzero": _SHAPED_BY_VALUES,
    "randomness": "draws from torch's global generator; draw within `with fnrl.random.seeded(key):`"
    " by torch.rand, torch.randn or a distribution, or take noise as an argument",
    "setup_context": "calls an alias of an autograd.Function's apply; write MyFunction.apply(x)",
    "escaped": CLOSES_OVER.replace("a scan's step uses", "has a scan whose step uses"),
    "inplace arithmetic": "writes into a tensor that all members share; use torch.stack",
}


class Untraceable(FnrlError):
    """The code breaks a rule of phases, whatever its data."""


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Meanwhile, what `vmap` or a tracer refuses gets the user's line and a remedy."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        for symptom, cause in _UNTRACEABLE.items():
            if symptom in str(error):
                raise Untraceable(f"{user_line(error)}{subject} {cause}") from None
        raise


@dataclass
class Compilation:
    """How one phase was compiled.

    Attributes:
        backend: `"kernel"` for the member loop, or `"inductor"`.
        cached: whether the disk cache held the built code.
        flops: of matrix products, for one member and one step.
        fallback: why the member loop could not be used, if it was tried.
    """

    name: str
    backend: str
    trace_seconds: float
    build_seconds: float
    cached: bool
    flops: int
    fallback: str | None = None


class Invocation(NamedTuple):
    """One run of a phase. It is `in_place` if the runner copied none of its inputs.

    `has_changed` tells whether any Python state has that the user's code in it can reach.
    """

    function: Callable[..., Any]
    run: Runner
    inputs: list[Tensor]
    where: Where
    outputs: list[Tensor]
    in_place: bool
    has_changed: Callable[[], bool] | None = None


class Iteration(NamedTuple):
    """What a backend makes a `Recording` from.

    Attributes:
        phases: in the order in which they ran.
        again: runs them once more on the same state, and gives the new log's leaves.
        log: the leaves of the log that they gave, each `[members, ...]`.
        history: for each of those, `[members, room, ...]`.
    """

    phases: list[Invocation]
    again: Callable[[], list[Tensor]]
    log: list[Tensor]
    history: list[Tensor]


class Recording(Protocol):
    log: list[Tensor]
    """Each repeat overwrites these."""

    def repeat(self, count: int, position: int) -> None:
        """Run the iteration `count` times, and put its logs in the history from `position` on."""


class Compiled(Protocol):
    """A phase that a backend has compiled."""

    record: Compilation
    reusable: bool
    """Whether it serves any number of members, with or without a mask."""

    def bind(self, inputs: Sequence[Tensor], where: Where, steps: int | None) -> Runner:
        """A runner for tensors laid out as these. `steps` is None unless this is a scan."""


@dataclass(eq=False)
class Phase:
    """`function`, for arguments of one structure: `(carry, row, args)`, flattened in that order.

    `run` returns the leaves of the new carry, then those of the output, and then the code of its
    checks if it has any `problems` to check for.
    """

    function: Callable[..., Any]
    mode: Mode
    structure: Structure
    is_built_in: bool = False
    precision: str = field(default_factory=current_precision)
    # Known once it has run:
    output: Structure | None = None
    written: Sequence[int] = ()
    problems: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return phase_name(self.function)

    @property
    def carried(self) -> int:
        return self.structure.child(0).num_leaves

    @property
    def scanned(self) -> range:
        """The inputs that have a step axis after the member axis."""
        return range(self.carried, self.carried + self.structure.child(1).num_leaves)

    def run(self, *inputs: Tensor) -> list[Tensor]:
        """One step for every member, through `vmap`."""
        with explained("compiled code"), rounding(self.precision):
            return torch.func.vmap(self._member)(*inputs)

    def _member(self, *inputs: Tensor) -> list[Tensor]:
        carry, row, args = self.structure.unflatten(inputs)
        leading = {"call": (), "scan": (carry, row)}.get(self.mode, (carry,))
        checks = Checks({}, guarded=not self.is_built_in)
        result, code = checked(checks, self.function, *leading, *args)
        if leading and (not isinstance(result, tuple) or len(result) != 2):
            raise FnrlError(f"{self.name} must return (carry, output)")
        moved, out = result if leading else (None, result)
        require_tensors((moved, out), f"{self.name} returns")
        self._check_carry(self.structure.child(0).unflatten(inputs[: self.carried]), moved)
        outputs, self.output = flatten(out)
        new = flatten(moved)[0]
        self.written = [slot for slot, leaf in enumerate(new) if leaf is not inputs[slot]]
        self.problems = (*checks.problems,)
        return new + outputs + ([] if code is None else [code])

    def _check_carry(self, before: Any, after: Any) -> None:
        (old, structure), (new, new_structure) = flatten(before), flatten(after)
        if structure != new_structure:
            changed = sorted(named_leaves(before).keys() ^ named_leaves(after).keys())
            place = f" at {changed[0]!r}" if changed else ""
            raise FnrlError(f"{self.name} changes the structure of its carry{place}; keep it fixed")
        for index, (a, b) in enumerate(zip(old, new, strict=True)):
            if a.shape != b.shape or a.dtype != b.dtype:
                path = list(named_leaves(before))[index]
                raise FnrlError(
                    f"{self.name} changes {repr(path) if path else 'its carry'} from "
                    f"{a.dtype} {list(a.shape)} to {b.dtype} {list(b.shape)}; "
                    "a carry keeps its shapes and dtypes"
                )


def phase_of_scan(body: Body, inputs: Sequence[Tensor]) -> tuple[Phase, list[Tensor]]:
    """The step of a scan within a phase, and its inputs for one step of a single member."""
    carry, xs, args = body.split_inputs([x[None] for x in inputs])
    examples, structure = flatten((carry, [x[:, 0] for x in xs], (*args,)))
    return Phase(body.scanned_step, "scan", structure), examples


def phase_name(function: Callable[..., Any]) -> str:
    while isinstance(function, partial | Scattering):
        function = function.func if isinstance(function, partial) else function.function
    return getattr(function, "__qualname__", type(function).__name__).replace("._", ".")


def require_tensors(tree: Any, subject: str) -> None:
    for index, leaf in enumerate(flatten(tree)[0]):
        if not isinstance(leaf, Tensor):
            path = list(named_leaves(tree))[index].partition(".")[2]
            raise FnrlError(
                f"{subject} a {type(leaf).__name__}{f' at {path!r}' if path else ''}; "
                "make it a tensor or wrap it in Static"
            )
