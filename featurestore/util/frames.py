"""Results as pandas DataFrames. pandas is optional, so it is imported here alone, and only when asked for."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from featurestore.errors import FstoreError

if TYPE_CHECKING:
    import pandas as pd


def data_frame(data: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> "pd.DataFrame":
    """A DataFrame of {column: cells}, or of a list of {column: cell}."""
    try:
        import pandas as pd
    except ImportError as error:
        raise FstoreError("to_pandas() needs pandas. Install it with `pip install pandas`.") from error
    return pd.DataFrame(data)
