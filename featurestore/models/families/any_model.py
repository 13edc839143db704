"""What the families of any text, image or vision-language model share: loading by the config, and reading outputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from featurestore.errors import FstoreError, ModelError, reason_of
from featurestore.models.base import PaddedModel
from featurestore.models.networks.architecture import named_class, network_class
from featurestore.models.networks.loading import MismatchError


class AnyModel(PaddedModel):
    """A model that no family of its own covers."""

    _named: Any = None  # the class that the config names, once `AutoModel` has failed

    def network_class(self) -> Any:
        return self._named or network_class(self.checkpoint, self.config)

    def load(self, device: torch.device) -> None:
        try:
            super().load(device)
            return
        except MismatchError:
            # Some classes save their tensors in a way that only they read back.
            if named_class(self.config) in (None, self.network_class()):
                raise
        self._named = named_class(self.config)
        super().load(device)

    @contextmanager
    def probing(self, row: str) -> Iterator[None]:
        """Refuse a model that rejects a plain row, as do those that also need boxes, questions or a second image."""
        try:
            yield
        except FstoreError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            reason = f"it also looks for {error}" if isinstance(error, KeyError) else reason_of(error)
            raise ModelError(f"{self.checkpoint.source} doesn't run on {row}: {reason}.") from error
