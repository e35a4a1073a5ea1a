"""Markdown tables, for the results that the docs show."""

from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def write_section(page: Path, mark: str, text: str) -> None:
    """Replace what lies between `<!-- mark -->` and the next `<!-- end -->`."""
    start, end = f"<!-- {mark} -->\n", "<!-- end -->"
    before, rest = page.read_text().split(start)
    page.write_text(f"{before}{start}\n{text}\n\n{rest[rest.index(end) :]}")
