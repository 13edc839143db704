"""The release's number. It is written here, so that it is known in a checkout that was never installed."""

__version__ = "0.2.0"
