"""Finds fonts for the characters that matplotlib's own lacks, such as Chinese or Japanese ones."""

import warnings
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def spelt_out(name: str) -> str:
    """A character that no font has becomes its code, as in `U+5B9F`."""
    nowhere = {ord(c): f"U+{ord(c):04X} " for c in _lacking(name, None) if not _family_with(c)}
    if nowhere:
        message = "no installed font has some characters of a name; try Noto Sans CJK"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return name.translate(nowhere).rstrip() if nowhere else name


def legible(figure: Figure) -> Figure:
    """With the further fonts that its texts need."""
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
