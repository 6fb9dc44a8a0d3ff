"""Fills in a template. Each page extends page.html.jinja, and is one file that loads nothing."""

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from bertsmith.report.confidence import describe_confidence
from bertsmith.report.terminal import printable


def _escape_controls(value: object) -> object:
    """Escape control characters, which HTML escaping leaves. A macro's markup has been through both already."""
    return printable(value) if type(value) is str else value


_TEMPLATES = Environment(
    loader=PackageLoader("bertsmith.report"),
    autoescape=select_autoescape(disabled_extensions=["md.jinja"], default=True),
    finalize=_escape_controls,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.globals["describe_confidence"] = describe_confidence


def render(template: str, /, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.jinja").render(values)
