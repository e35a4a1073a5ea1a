"""Finds fonts for the characters that matplotlib's own lacks, such as Chinese or Japanese ones."""

import warnings
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def legible(text: Text) -> None:
    """Give `text` further fonts. A character that none has is spelt out, as in `U+5B9F`."""
    if (words := text.get_text()).isascii():
        return
    usual = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
    lacking = {c: _family_with(c) for c in words if not usual.get_char_index(ord(c))}
    if families := dict.fromkeys(filter(None, lacking.values())):
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
    if nowhere := {ord(c): f"U+{ord(c):04X} " for c, family in lacking.items() if not family}:
        text.set_text(words.translate(nowhere).rstrip())
        message = (
            "no installed font has some characters of a name; install one such as Noto Sans CJK"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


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
