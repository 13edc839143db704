"""Embed once, probe forever: a versioned store of text and image embeddings."""

import lazy_loader

# The API is listed in __init__.pyi and imported on first use, so that reading vectors never loads torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
