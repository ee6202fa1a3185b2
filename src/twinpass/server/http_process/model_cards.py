"""The names that clients may send as `model`, and what /v1/models says of each."""

import time
from typing import Any

from ..messages import ServerSettings, unknown_model
from .engine_client import ApiError


class ModelCards:
    """The served model, which is listed first, and its adapters."""

    def __init__(self, settings: ServerSettings, max_model_len: int) -> None:
        self._base_name = settings.name
        self._max_model_len = max_model_len
        self._cards = {settings.name: self._new_card(settings.name)}
        for name in settings.adapters:
            self.add_adapter(name)

    def __contains__(self, name: str) -> bool:
        return name in self._cards

    @property
    def num_adapters(self) -> int:
        """The number of adapters that are served."""
        return len(self._cards) - 1

    async def list_all(self) -> dict[str, Any]:
        """Answer GET /v1/models."""
        return {"object": "list", "data": list(self._cards.values())}

    async def describe(self, name: str) -> dict[str, Any]:
        """Answer GET /v1/models/NAME."""
        self.check_exists(name)
        return self._cards[name]

    def check_exists(self, name: str) -> None:
        """Raise `ApiError` unless the model or an adapter has this name."""
        if name not in self._cards:
            raise ApiError(unknown_model(name))

    def add_adapter(self, name: str) -> None:
        """List an adapter that the engine has taken."""
        self._cards[name] = self._new_card(name) | {"parent": self._base_name}

    def remove_adapter(self, name: str) -> None:
        """Stop listing an adapter that the engine has dropped."""
        del self._cards[name]

    def _new_card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "twinpass",
            "max_model_len": self._max_model_len,
        }
