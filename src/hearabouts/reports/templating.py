"""Render the pages in `templates`."""

import jinja2

from hearabouts import __version__
from hearabouts.text import escape_unprintable, format_rounded_duration


def render_template(name: str, **values: object) -> str:
    """Return the page of a file in `templates`, with all text of `values` escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_unprintable(value) if type(value) is str else value,
    )
    environment.filters["percent"] = lambda fraction, digits=1: f"{fraction:.{digits}%}"
    environment.filters["thousands"] = "{:,}".format
    environment.filters["duration"] = format_rounded_duration
    return environment.get_template(name).render(version=__version__, **values)
