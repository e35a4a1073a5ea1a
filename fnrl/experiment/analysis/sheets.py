"""Where a figure's panels go, and how they look. No pyplot, and no global setting of matplotlib."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.lines import Line2D
from matplotlib.text import Text

from fnrl.core.errors import FnrlError

MAX_PANELS = 24
GREY = "#B8BEC6"
PAGE, COLUMN = 10.0, 3.25  # inches: the report's page, and one column of a paper


class Picture(Figure):
    """It shows in a notebook by itself, and its PDF has no Type 3 fonts, which venues refuse."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42, "svg.hashsalt": "fnrl"}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        return rendered(self, "png")


def rendered(figure: Figure, format: str) -> bytes:
    buffer, dpi = io.BytesIO(), 130 if figure.get_figwidth() > 2 * COLUMN else 200
    figure.savefig(buffer, format=format, dpi=dpi)
    return buffer.getvalue()


@dataclass(frozen=True)
class Sheet:
    """A new figure `width` inches wide, or else the user's `axes`: one, or one for each panel."""

    width: float = PAGE
    axes: Any = None

    @property
    def points(self) -> float:
        """The size of its text."""
        return float(np.interp(self.width, (COLUMN, PAGE), (7, 10)))

    @property
    def stroke(self) -> float:
        """The factor on lines and marks."""
        return float(np.interp(self.width, (COLUMN, PAGE), (0.65, 1)))

    def letters(self, share: float = 1.0) -> int:
        """About how many fit in that share of the width."""
        return max(8, int(share * self.width * 72 / (0.6 * self.points)))

    def panels(
        self, titles: Sequence[str], legend: Mapping[str, str], rows_inside: int = 0
    ) -> tuple[Figure, dict[str, Axes]]:
        """Titled panels, with a legend of `{label: colour}`. They may hold `rows_inside` bars."""
        if self.axes is not None:
            return self._users(titles, legend)
        shown, line = titles[:MAX_PANELS], self.points / 72
        most = 3 if self.width > 1.6 * COLUMN else 2
        columns = min(most, 2 if len(shown) == 4 else len(shown))
        rows = math.ceil(len(shown) / columns)
        labels = [literal(label, self.letters(0.85)) for label in legend]
        across = max(1, min(4, self.letters() // (8 + max(map(len, labels), default=0))))
        height = min(3.4, 0.5 * self.width / columns + 4.5 * line)
        height = (6 + 2.6 * rows_inside) * line if rows_inside else height
        size = self.width, rows * height + 1.8 * line * math.ceil(len(labels) / across) + line
        figure, panels = Picture(figsize=size, layout="constrained"), {}
        for number, title in enumerate(shown, start=1):
            axes = panels[title] = figure.add_subplot(rows, columns, number)
            self._style(axes, literal(title, self.letters(0.75 / columns)))
        if len(shown) < len(titles):
            figure.suptitle(f"The first {len(shown)} of {len(titles)} panels", fontsize=self.points)
        where = {"loc": "outside lower center", "ncols": across, "fontsize": 0.95 * self.points}
        _add_legend(figure, labels, list(legend.values()), 3 * self.stroke, **where)
        return figure, panels

    def label(self, axes: Axes, x: str, y: str = "") -> None:
        size: Any = {} if self.axes is not None else {"fontsize": self.points}
        axes.set_xlabel(x, **size)
        axes.set_ylabel(y, **size)

    def _style(self, axes: Axes, title: str) -> None:
        axes.set_title(title, loc="left", fontsize=1.1 * self.points, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GREY)
        axes.tick_params(which="both", color=GREY, labelsize=0.9 * self.points)
        axes.grid(color="#ECEEF1")
        axes.set_axisbelow(True)

    def _users(self, titles: Sequence[str], legend: Mapping[str, str]) -> Any:
        given = list(np.ravel(self.axes))
        if len(given) < len(titles) or not all(isinstance(axes, Axes) for axes in given):
            raise FnrlError(
                f"ax must be matplotlib Axes, one for each of {list(titles)!s:.200}; "
                "for one environment alone, pass env="
            )
        for axes, title in zip(given, titles, strict=False):
            axes.set_title(literal(title, 60))
        labels = [literal(label, 60) for label in legend]
        _add_legend(given[0], labels, list(legend.values()), 2, fontsize="small")
        return given[0].figure, dict(zip(titles, given, strict=False))


def _add_legend(
    owner: Any, labels: Sequence[str], colors: Sequence[str], stroke: float, **how: Any
) -> None:
    if labels:
        handles = [Line2D([], [], color=color, linewidth=stroke) for color in colors]
        box = owner.legend(handles, ["label"] * len(labels), frameon=False, **how)
        # Set afterwards, since a legend may skip labels that start with an underscore.
        for text, label in zip(box.get_texts(), labels, strict=True):
            text.set_text(label)


def literal(text: str, width: int) -> str:
    """Users' text on one line, cut to fit, and with `$` kept from starting a formula."""
    text = _spelt_out(" ".join(text.split()))
    if len(text) > width:
        text = f"{text[: width // 2 - 1]}…{text[-(width // 2) :]}"
    return text.replace("$", r"\$")


def _spelt_out(name: str) -> str:
    """A character that no font has becomes its code, as in `U+5B9F`."""
    nowhere = {ord(c): f"U+{ord(c):04X} " for c in _lacking(name, None) if not _family_with(c)}
    if nowhere:
        message = "no installed font has some characters of a name; try Noto Sans CJK"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return name.translate(nowhere).rstrip() if nowhere else name


def legible(figure: Figure) -> Figure:
    """With fonts for the characters that matplotlib's own lacks, such as Chinese ones."""
    for text in figure.findobj(Text):
        lacking = _lacking(text.get_text(), text.get_fontproperties())
        if families := list(filter(None, map(_family_with, lacking))):
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
    return figure


def _lacking(words: str, font: FontProperties | None) -> list[str]:
    if words.isascii():
        return []
    usual = font_manager.get_font(font_manager.findfont(font or FontProperties()))
    return [c for c in words if not (c.isascii() or usual.get_char_index(ord(c)))]


@cache
def _family_with(character: str) -> str | None:
    for path, font in _installed().items():
        if font.get_char_index(ord(character)):
            font_manager.fontManager.addfont(path)  # its list of fonts may be older than this one
            return font.family_name
    return None


@cache
def _installed() -> dict[str, FT2Font]:
    fonts = {}
    for path in sorted(font_manager.findSystemFonts()):
        try:
            fonts[path] = FT2Font(path)
        except (OSError, RuntimeError):
            continue
    return {path: font for path, font in fonts.items() if font.scalable}
