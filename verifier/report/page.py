"""Renders an HTML template. Every value is escaped, and the page is self-contained."""

from base64 import b64encode
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from verifier.report.tables import format_three_digits


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": format_three_digits, "image": _encode_data_url}
    text = environment.get_template(template).render(values)
    path.write_text(text, encoding="utf-8", errors="replace")


def _encode_data_url(svg: str) -> str:
    return "data:image/svg+xml;base64," + b64encode(svg.encode()).decode()
