"""Fills in a template. Each page extends page.html.jinja, and is one file that loads nothing."""

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from bertsmith.report.terminal import printable


def _shown(value: object) -> object:
    """Escaping, which follows, knows only HTML's own characters. What a macro returns has been through both."""
    return printable(value) if type(value) is str else value


_TEMPLATES = Environment(
    loader=PackageLoader("bertsmith.report"),
    autoescape=select_autoescape(disabled_extensions=["md.jinja"], default=True),
    finalize=_shown,
    undefined=StrictUndefined,
    trim_blocks=True,
)


def fill(template: str, /, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.jinja").render(values)
