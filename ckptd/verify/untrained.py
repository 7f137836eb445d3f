"""`untrained`: an adapter that adds nothing to its model, though it has had gradients."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping

from ckptd.formats.pickles.tensors import is_count
from ckptd.layouts import names
from ckptd.layouts.save import Member, Save
from ckptd.types.findings import finding
from ckptd.types.report import Finding
from ckptd.types.text import listing
from ckptd.verify import counters, outliers, roles, sanity
from ckptd.verify.single_pass import Observations

_FEWEST_STEPS = 2  # a warm-up's first step has a learning rate of 0
_LORA_UP = re.compile(r"(^|[./_])lora[._](B|up)[./]")
_PADDED = re.compile(r"[-_](0\d{4,17})\.")  # kohya's epoch, or ai-toolkit's step


def findings(save: Save, seen: Mapping[Member, Observations]) -> Iterator[Finding]:
    named = (t for t in save.tensors if "lora" in t.name and _LORA_UP.search(t.name))
    ups = [t for t in named if t.elements and not roles.is_optimizers(t)]
    if not ups or not all(outliers.is_zero(save, tensor) for tensor in ups):
        return
    # A gradient scaler may have skipped every step so far, which only the optimizer shows.
    step, updates = _step(save), [o.steps for o in counters.optimizers(save).values()]
    has_run = min(step, max((n for n in updates if n is not None), default=step)) >= _FEWEST_STEPS
    if has_run and not _had_only_zero_gradients(save, seen):
        message = (
            f"The adapter is at step {step:,}, but all {len(ups):,} of its B matrices are still "
            f"zero, so it adds nothing to the model: {listing([t.name for t in ups], 2)}."
        )
        yield finding("untrained", message, tensor=ups[0].name)


def _step(save: Save) -> int:
    """A lone file may state it as kohya's scripts and ai-toolkit do."""
    if (step := counters.step(save)) is not None:
        return step
    for _, description in save.described:
        with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
            said = description.metadata
            step = (
                json.loads(said.get("ss_steps") or "0") or json.loads(said["training_info"])["step"]
            )
            return step if is_count(step) else 0
    padded = _PADDED.search(names.leaf_of(save.checkpoint.name))
    return int(padded[1]) if padded else 0


def _had_only_zero_gradients(save: Save, seen: Mapping[Member, Observations]) -> bool:
    """That is so in GRPO until the rewards of some group differ."""
    if moments := {t.storage for t in save.tensors if roles.is_moment(t)}:
        return all(moments.isdisjoint(each.not_blank) for each in seen.values())
    log = sanity.log_of(save)
    spreads = [spread for _, spread in sanity.logged(log, "reward_std")]
    return bool(spreads) and not any(spreads)
