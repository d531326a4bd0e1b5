"""Tells where a recording was made, whatever device recorded it."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, which keeps start-up short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.2.0"
