"""Renders templates. Every value is escaped, and no template marks one as safe."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..sinks.queries import GROUPS
from . import charts, timeline, words
from .ask import FIELDS, link

PIECE_TEXTS = 8000
FILTERS = """money cost tokens read_by cached percent count plural short span ago clock visible gist indented
    place"""

environment = Environment(
    loader=PackageLoader(__package__ or ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
environment.filters |= {name: getattr(words, name) for name in FILTERS.split()} | {
    "r": partial(round, ndigits=2)
}
shared: dict[str, Any] = {
    "link": link,
    "by_day": charts.by_day,
    "layout": timeline.layout,
    "FIELDS": FIELDS,
    "GROUPS": GROUPS,
}
environment.globals |= shared


def render(name: str, data: dict[str, Any] | None = None, **more: Any) -> Iterator[bytes]:
    """In pieces, so that a browser can work on a long page while the rest is rendered."""
    texts = environment.get_template(f"{name}.html").generate(data or {}, view=name, data=data, **more)
    while piece := list(islice(texts, PIECE_TEXTS)):
        yield "".join(piece).encode(errors="replace")
