"""The `cache` command."""

import dataclasses

import hearabouts
from hearabouts.cli.display import log, print_json, print_lines, print_tables
from hearabouts.cli.options import Flag, Json
from hearabouts.text import Table


def cache(*, clear: Flag = False, json: Json = False) -> None:
    """Show the location, size and contents of the cache.

    Parameters
    ----------
    clear
        Empty the cache first. Interrupted runs then restart from the beginning.
    """
    if clear:
        hearabouts.clear_cache()
        log.info("Cleared.")
    cache_info = hearabouts.cache_info()
    if json:
        print_json(dataclasses.asdict(cache_info))
        return
    used_bytes = sum(usage.bytes for usage in cache_info.kinds.values())
    print_lines(f"{cache_info.folder}: {used_bytes / 1e9:.2f} of {cache_info.limit_bytes / 1e9:g} GB")
    rows = [[kind, f"{usage.files:,}", f"{usage.bytes / 1e6:,.1f}"] for kind, usage in cache_info.kinds.items()]
    print_tables([Table("", ["kind", "files", "MB"], rows)])
