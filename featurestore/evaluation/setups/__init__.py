"""Setups: what one classifier sees, from a name such as `a:claim~a:image+table:party` to a matrix."""

import lazy_loader

# Imported on first use, so that `transform` needs neither a store nor pyarrow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
