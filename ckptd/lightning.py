"""A callback and a `CheckpointIO` for Lightning."""

import importlib
import importlib.util
import itertools
import logging
import os
import sys
import threading
from functools import partial
from typing import Any

from ckptd.client.guard import Guard
from ckptd.saving import outcomes
from ckptd.saving.saver import save
from ckptd.types.errors import BadCheckpoint

__all__ = ["CkptdCallback", "CkptdCheckpointIO"]

# Lightning goes by two names, and a Trainer takes only callbacks of its own.
_PACKAGES = [
    name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules
] or ["lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"]
_BASES = [importlib.import_module(name).Callback for name in _PACKAGES]
_IO_BASES = [importlib.import_module(f"{name}.plugins").TorchCheckpointIO for name in _PACKAGES]
_removing = threading.RLock()  # on Slurm, Lightning saves from a signal's handler

log = logging.getLogger("ckptd")


class CkptdCallback(*_BASES):  # type: ignore[misc]
    """Waits for each save's verdict, and makes a bad save again at once if that may help.

    It takes the arguments of `ckptd.Guard`.
    """

    def __init__(self, server: str | None = None, **options: Any) -> None:
        self._guard = Guard(server, **options)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Wrap the trainer's `save_checkpoint`, since Lightning has no hook after a save."""
        if isinstance(trainer.strategy.checkpoint_io, CkptdCheckpointIO):  # which asks by itself
            return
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


class CkptdCheckpointIO(*_IO_BASES):  # type: ignore[misc]
    """Saves with `ckptd.save`, and waits for neither the disk nor the verdict.

    It takes the arguments of `ckptd.Guard`.
    """

    def __init__(self, server: str | None = None, **options: Any) -> None:
        super().__init__()
        self._guard = Guard(server, **options)
        self._last: Any = None  # the future of the newest save
        self._to_remove: dict[str, Any] = {}  # each once this save has landed

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None, "_to_remove": {}}

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(path):
            self.teardown()
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        os.makedirs(os.path.dirname(path := _absolute(path)), exist_ok=True)
        with _removing:
            self._to_remove.pop(path, None)
        self._last = save(checkpoint, path)
        if os.path.basename(path) != ".temp.ckpt":  # in which `ddp_spawn` hands back the weights
            self._guard._judge_later(self._last)

    def remove_checkpoint(self, path: Any) -> None:
        """Lightning asks for this as soon as it has asked for the save that takes its place."""
        if self._last is None or "://" in str(path):
            super().remove_checkpoint(path)
        else:
            self._to_remove[path := _absolute(path)] = self._last
            self._last.add_done_callback(partial(self._remove, path))

    def _remove(self, path: str, landed: Any) -> None:
        with _removing:
            if not landed.has_failed() and self._to_remove.get(path) is landed:
                del self._to_remove[path]
                super().remove_checkpoint(path)

    def load_checkpoint(self, *arguments: Any, **options: Any) -> Any:
        outcomes.wait_for_all()
        return super().load_checkpoint(*arguments, **options)

    def teardown(self) -> None:
        outcomes.wait_for_all()
        for path, landed in self._to_remove.copy().items():
            self._remove(path, landed)
        outcomes.raise_unasked()


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
