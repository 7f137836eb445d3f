"""Where loaded tensors go, and whether they fit there."""

from collections.abc import Mapping
from typing import Any

import torch

from ckptd.objects import build
from ckptd.types.errors import CkptdError
from ckptd.types.text import human_size


class Devices:
    """Maps the device that a tensor was saved on to the one that it is loaded to.

    `wanted` is a device, a map from saved devices to new ones, or "original".
    """

    def __init__(self, wanted: Any) -> None:
        self._only = None
        self._by_saved: dict[str, Any] = {}
        if isinstance(wanted, Mapping):
            self._by_saved = {str(saved): _usable(new) for saved, new in wanted.items()}
        elif wanted != "original":
            self._only = _usable("cpu" if wanted is None else wanted)

    def for_saved(self, saved: str | None) -> Any:
        """Return the device to load to. As with `map_location`, one that a map omits stays."""
        if self._only is not None:
            return self._only
        if (saved := saved or "cpu") not in self._by_saved:
            kind = self._by_saved.get(saved.partition(":")[0])
            self._by_saved[saved] = _usable(saved) if kind is None else kind
        return self._by_saved[saved]


def _usable(device: Any) -> Any:
    if (found := build.usable(device)).type == "meta":
        raise CkptdError("The device 'meta' cannot be used here: it holds no values.")
    return found


def require_room(needed: Mapping[Any, int]) -> None:
    for device, size_bytes in needed.items():
        if (free := free_bytes(device)) is not None and size_bytes > free:
            raise CkptdError(
                f"This needs {human_size(size_bytes)} on {device}, which has {human_size(free)} "
                "free. Select less, choose a smaller dtype, or use load_into."
            )


def free_bytes(device: Any) -> int | None:
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)
