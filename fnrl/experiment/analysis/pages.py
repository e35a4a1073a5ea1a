"""Writes a page, with its figures and tables beside it."""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from fnrl.core.errors import FnrlError
from fnrl.experiment.analysis.report_tables import to_csv
from fnrl.experiment.analysis.sheets import COLUMN, PAGE, Sheet, legible, rendered


def write_page(
    directory: Path,
    template: str,
    drawings: Mapping[str, Callable[[Sheet], Figure]],
    tables: Mapping[str, pd.DataFrame],
    texts: Mapping[str, str],
    **context: Any,
) -> Path:
    """The keys are the files' names, and hold no user's text. Gives the page's path.

    A figure is a PNG as wide as the page, and a PDF and an SVG as wide as a paper's column.
    """
    files, images = {name: text.encode() for name, text in texts.items()}, {}
    for name, draw in drawings.items():
        wide, narrow = legible(draw(Sheet(PAGE))), legible(draw(Sheet(COLUMN)))
        files[f"{name}.png"] = rendered(wide, "png")
        files |= {f"{name}.{format}": rendered(narrow, format) for format in ("pdf", "svg")}
        images[name] = base64.b64encode(files[f"{name}.png"]).decode()
    files |= {f"{name}.csv": to_csv(table) for name, table in tables.items()}
    loader = jinja2.PackageLoader("fnrl.experiment", "analysis")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = pages.get_template(template).render(context, images=images, files=sorted(files))
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in (files | {"index.html": page.lstrip().encode()}).items():
            (directory / name).write_bytes(content)
    except OSError as error:
        raise FnrlError(
            f"cannot write the report in {directory}: {error.strerror}; choose another directory"
        ) from error
    return directory / "index.html"
