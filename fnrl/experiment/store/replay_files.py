"""Replay on disk: each file holds only rows that earlier files lack."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fnrl.core.tree import leaves, named_leaves
from fnrl.data.replay import Ring
from fnrl.experiment.store.files import making_sense_of, read_tensors, write_tensors

FILE_BYTES = 2**26  # bounds the memory that writing and reading take


class Segment(NamedTuple):
    """A file with each member's rows numbered from `first` up to `end`, both `[members]`."""

    file: str
    first: Tensor
    end: Tensor

    def is_held_by(self, replay: Ring) -> bool:
        """Whether any of its rows has not been overwritten yet."""
        oldest = replay.added.cpu() - replay.capacity
        return bool((self.end > torch.maximum(self.first, oldest)).any())

    def places(self, capacity: int) -> tuple[Tensor, Tensor]:
        """The member and the ring position of each row of the file."""
        number = self.first[:, None] + torch.arange(int((self.end - self.first).max()))
        present = number < self.end[:, None]
        return present.nonzero()[:, 0], number[present] % capacity


def write_rows(directory: Path, stem: str, replay: Ring, saved: Tensor) -> Iterator[Segment]:
    """Store the rows that were added since the counts were `saved`."""
    added = replay.added.to("cpu", copy=True)
    first = torch.maximum(saved, added - replay.capacity)
    rows = max(1, FILE_BYTES // sum(column[:, 0].nbytes for column in leaves(replay.rows)))
    for piece, offset in enumerate(range(0, int((added - first).max()), rows)):
        bounds = (torch.minimum(first + count, added) for count in (offset, offset + rows))
        segment = Segment(f"{stem}-{piece}.safetensors", *bounds)
        places = segment.places(replay.capacity)
        columns = {name: x[places] for name, x in named_leaves({"rows": replay.rows}).items()}
        numbers = {"first": segment.first, "end": segment.end}
        write_tensors(directory / segment.file, numbers | columns)
        yield segment


def read_rows(path: Path, replay: Ring) -> Segment:
    """Put a file's rows back in their places."""
    stored = read_tensors(path)
    with making_sense_of(path):
        segment = Segment(path.name, stored["first"], stored["end"])
        if not 0 <= (segment.end - segment.first).max() <= FILE_BYTES:
            raise ValueError("its rows are numbered wrongly")
        places = segment.places(replay.capacity)
        for name, column in named_leaves({"rows": replay.rows}).items():
            column[places] = stored[name].to(column.device)
    return segment
