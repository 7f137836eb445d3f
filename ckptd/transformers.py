"""A callback for the transformers Trainer."""

import logging
import os
from typing import Any

import torch
from transformers import TrainerCallback

from ckptd.client.guard import Guard
from ckptd.types.errors import BadCheckpoint

__all__ = ["CkptdCallback"]


class CkptdCallback(TrainerCallback):  # type: ignore[misc]
    """Waits for each save's verdict, and saves again after the next step if that may help.

    It takes the arguments of `ckptd.Guard`.
    """

    def __init__(self, server: str | None = None, **options: Any) -> None:
        self._guard = Guard(server, **options)
        self._failures = 0  # in a row, of saves that are to be made again

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        decision = [("go on", "")]
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if is_distributed:
            torch.distributed.barrier()  # each rank writes files of its own
        if state.is_world_process_zero:
            path = os.path.join(args.output_dir, f"checkpoint-{state.global_step}")
            step, _report, complaint = self._guard._judge(path, self._failures)
            decision = [(step, complaint)]
        if is_distributed:
            torch.distributed.broadcast_object_list(decision)
        if decision[0][0] == "stop":
            raise BadCheckpoint(decision[0][1])
        self._failures = self._failures + 1 if decision[0][0] == "again" else 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save |= bool(self._failures)

    on_epoch_end = on_step_end  # it follows the last step too

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._failures and state.is_world_process_zero:
            logging.getLogger("ckptd").warning(
                "Training has ended, and its last save is still bad."
            )
