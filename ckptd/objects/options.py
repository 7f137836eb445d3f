"""What a user asks `convert`, `fetch` or `follow` to make of a checkpoint."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from ckptd.types.errors import CkptdError

FORMATS = ("torch", "safetensors", "pretrained")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of a conversion. Making them refuses what no save could satisfy."""

    to: str | None = None
    base: str | None = None
    merge: bool = False  # an adapter into the base
    select: str | None = None
    dtype: str | None = None  # as `casting.named` gives it
    lossy: bool = False  # the result may lack a part of a tensor or of a model

    def __post_init__(self) -> None:
        if self.to not in (None, *FORMATS):
            raise CkptdError(f"The format is torch, safetensors or pretrained, not '{self.to}'.")
        if self.merge and not (self.is_pretrained and self.base):
            raise CkptdError(
                "--merge needs --to pretrained and --base DIR, the model that the adapter was "
                "trained on."
            )
        if self.base is not None and not self.is_pretrained:
            raise CkptdError('base needs to="pretrained".')
        if self.base is not None and not os.path.isdir(self.base):
            raise CkptdError(
                f"--base {self.base} is not a directory. Give one that holds config.json."
            )
        if self.is_pretrained and self.dtype and self.dtype.startswith("float8"):
            raise CkptdError(f"No engine opens a model that is merely cast to {self.dtype}.")

    def between(self, source: str, dest: str) -> "Options":
        """Add the format that the destination's extension implies."""
        if dest.endswith(".safetensors") and Path(source).suffix != ".safetensors":
            return replace(self, to=self.to or "safetensors")
        return self

    @property
    def is_pretrained(self) -> bool:
        return self.to == "pretrained"

    @property
    def converts(self) -> bool:
        """Whether anything but the checkpoint's own files is wanted."""
        return self != Options(lossy=self.lossy)
