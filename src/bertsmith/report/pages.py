"""Fills in a template. Each extends page.html.jinja, and is one file that loads nothing."""

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader("bertsmith.report", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def render(page: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{page}.html.jinja").render(values)
