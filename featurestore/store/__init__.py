"""The store: versioned tables and vectors, as plain Zarr in a folder or on S3."""

from featurestore.store.current import FeatureInfo
from featurestore.store.keys import FeatureName, Key, parse_feature
from featurestore.store.parts import PartWriter
from featurestore.store.pool import Pool
from featurestore.store.runs import Draft, Runs
from featurestore.store.selection import Features, Selection
from featurestore.store.store import Store, open
from featurestore.store.tables import DatasetAdded
from featurestore.store.versions import Version

__all__ = [
    "DatasetAdded",
    "Draft",
    "FeatureInfo",
    "FeatureName",
    "Features",
    "Key",
    "PartWriter",
    "Pool",
    "Runs",
    "Selection",
    "Store",
    "Version",
    "open",
    "parse_feature",
]
