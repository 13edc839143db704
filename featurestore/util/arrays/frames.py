"""Results as pandas DataFrames. pandas is optional, so it is imported here alone, and only when asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

from featurestore.errors import FstoreError

if TYPE_CHECKING:
    import pandas as pd

Record = TypeVar("Record")


def data_frame(data: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> "pd.DataFrame":
    """A DataFrame of {column: cells}, or of a list of {column: cell}."""
    try:
        import pandas as pd
    except ImportError as error:
        raise FstoreError("to_pandas() needs pandas. Install it with `pip install pandas`.") from error
    return pd.DataFrame(data)


class Records(list[Record]):
    """A list of results of one kind, which can also be had as a table."""

    def to_pandas(self) -> "pd.DataFrame":
        """A row for each result, with the columns that `--json` gives it."""
        return data_frame([_columns(record) for record in self])


def _columns(record: Any) -> dict[str, Any]:
    if hasattr(record, "to_json"):
        return record.to_json()
    return {field.name: getattr(record, field.name) for field in fields(record)}
