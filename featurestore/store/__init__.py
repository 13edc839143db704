"""The store: versioned tables and vectors, as plain Zarr in a folder or on S3."""

from featurestore.store.catalog.runs import Draft, Runs
from featurestore.store.features.current import FeatureInfo
from featurestore.store.features.parts import PartWriter
from featurestore.store.features.reuse import ReusableVectors
from featurestore.store.features.selection import Features, Selection
from featurestore.store.features.versions import Version
from featurestore.store.keys import FeatureName, Key, parse_feature
from featurestore.store.store import Store, open
from featurestore.store.tables.versions import DatasetAdded

__all__ = [
    "DatasetAdded",
    "Draft",
    "FeatureInfo",
    "FeatureName",
    "Features",
    "Key",
    "PartWriter",
    "ReusableVectors",
    "Runs",
    "Selection",
    "Store",
    "Version",
    "open",
    "parse_feature",
]
