"""Tables of text and images: how they are read, what a model is shown, and their digests."""

import lazy_loader

# Listed in __init__.pyi and imported on first use, so that listing a store loads neither Arrow nor Pillow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
