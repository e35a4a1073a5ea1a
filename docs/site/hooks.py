"""MkDocs hooks: files from outside `docs/`, formulas, and the commands' help."""

import os
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.structure.files import File

from fnrl.cli.main import command_parsers

ROOT = Path(__file__).parents[2]
OUTSIDE = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "notebooks/*.ipynb", "tests/*.txt")


def on_config(config):
    """A `math` block becomes MathML, which a browser draws with no script and no network."""

    def formula(source, *_, **__):
        mathml = convert(source.replace("'", "\N{PRIME}"), display="block")  # or it is raised twice
        return f'<p style="overflow-x: auto">{mathml}</p>'

    fence = {"name": "math", "class": "math", "format": formula}
    config.mdx_configs.setdefault("pymdownx.superfences", {})["custom_fences"] = [fence]


def on_files(files, config):
    for path in (path for pattern in OUTSIDE for path in ROOT.glob(pattern)):
        place = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, place, abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    """Links are written for the repository. On the site, `docs/` and the root are one directory."""
    source, place = Path(page.file.abs_src_path).parent, Path(page.file.src_uri).parent

    def moved(link):
        target = os.path.relpath(source / link[1], ROOT).removeprefix("docs/")
        return "](" + os.path.relpath(target, place)

    markdown = re.sub(r"\]\((?!https?:|#)([^)#]+)", moved, markdown)
    return markdown.replace("<!-- commands -->", "".join(map(_help, command_parsers()[1].values())))


def _help(command):
    return f"## {command.prog}\n\n```text\n{command.format_help()}```\n\n"
