"""The `fstore` command. Each module here adds its commands to the root group when it is imported."""

import importlib
import pkgutil

from featurestore.cli.root import fstore as main

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["main"]
