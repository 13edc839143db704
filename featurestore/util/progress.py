"""Progress bars on stderr."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm.auto import tqdm


def progress_bar(title: str, total: int | None, unit: str = "rows") -> "tqdm[Any]":
    """A bar with the rate and the time left, shown only on a terminal or in a notebook."""
    from tqdm.auto import tqdm

    return tqdm(desc=title, total=total, unit=f" {unit}", disable=None, leave=False, smoothing=0.05, dynamic_ncols=True)
