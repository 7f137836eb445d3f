"""A callback for Lightning."""

import importlib
import importlib.util
import itertools
import logging
import sys
from typing import Any

from ckptd.client.guard import Guard
from ckptd.types.errors import BadCheckpoint

__all__ = ["CkptdCallback"]

# Lightning goes by two names, and a Trainer takes only callbacks of its own.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules
] or ["lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"]
_BASES = [importlib.import_module(name).Callback for name in _PACKAGES]

log = logging.getLogger("ckptd")


class CkptdCallback(*_BASES):  # type: ignore[misc]
    """Waits for each save's verdict, and makes a bad save again at once if that may help.

    It takes the arguments of `ckptd.Guard`.
    """

    def __init__(self, server: str | None = None, **options: Any) -> None:
        self._guard = Guard(server, **options)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Wrap the trainer's `save_checkpoint`, since Lightning has no hook after a save."""
        if "Async" in type(trainer.strategy.checkpoint_io).__name__:
            log.warning("Asynchronous saves are not waited for. The daemon still judges them.")
            return

        def save_checkpoint(filepath: Any, *arguments: Any, **options: Any) -> None:
            for attempt in itertools.count():
                type(trainer).save_checkpoint(trainer, filepath, *arguments, **options)
                decision = self._guard._judge(filepath, attempt) if trainer.is_global_zero else None
                step, _, complaint = trainer.strategy.broadcast(decision)
                if step == "stop":
                    raise BadCheckpoint(complaint)
                if step == "go on":
                    return

        trainer.save_checkpoint = save_checkpoint

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        vars(trainer).pop("save_checkpoint", None)
