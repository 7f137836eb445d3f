"""Opening the saves that came before the one that is being judged."""

import contextlib
import threading
from collections.abc import Sequence
from functools import cached_property

from cachetools import LRUCache

from ckptd.formats.description import OtherFormat, Refusal
from ckptd.formats.reader import SourceChanged
from ckptd.layouts.checkpoint import Checkpoint
from ckptd.layouts.opening import open_save
from ckptd.layouts.save import Save
from ckptd.layouts.survey import Surveyor
from ckptd.series.series import NEAREST_UNJUDGED, Entry
from ckptd.types.report import SERVABLE, Status, status_of
from ckptd.types.stamp import Stamp
from ckptd.verify import sketch
from ckptd.verify.sketch import Sketch

TROUBLE = (OSError, SourceChanged, OtherFormat, Refusal)  # an earlier save may go at any time

# A series is judged one save after another, and each asks for the same few before it.
_sketches: LRUCache[tuple[str, Stamp], Sketch] = LRUCache(16)
_sketching = threading.Lock()  # a program may call `ckptd.check` from several threads


class EarlierSaves(contextlib.ExitStack):
    """Keeps the nearest open for all checks. One that cannot be opened is left out."""

    def __init__(self, save: Save, entries: Sequence[Entry]) -> None:
        super().__init__()
        self.entries, self._fs = entries, save.fs  # oldest first

    @cached_property
    def nearest(self) -> list[tuple[Entry, Save]]:
        """A few that have no verdict yet, newest first, and then the last valid one."""
        chosen: list[Entry] = []
        for entry in (each for each in reversed(self.entries) if each.path):
            if entry.status is Status.VALID:
                chosen.append(entry)
                break
            if entry.status is None and len(chosen) < NEAREST_UNJUDGED:
                chosen.append(entry)
        opened = ((entry, self._open(self._listed(entry), self)) for entry in chosen)
        return [(entry, save) for entry, save in opened if save]

    def sketch(self, entry: Entry) -> Sketch | None:
        """The sketch that was stored with an earlier save's verdict, or else a new one."""
        if entry.sketch:
            with contextlib.suppress(ValueError):
                return Sketch.decode(entry.sketch)
        with contextlib.suppress(*TROUBLE), contextlib.ExitStack() as stack:
            if (listed := self._listed(entry)) is None:
                return None
            with _sketching:
                if known := _sketches.get((listed.name, listed.stamp)):
                    return known
            near = (save for other, save in self.nearest if other is entry)
            save = next(near, None) or self._open(listed, stack)
            return sketch_of(save) if save else None
        return None

    def _listed(self, entry: Entry) -> Checkpoint | None:
        with contextlib.suppress(*TROUBLE):
            copy_of = entry.name if entry.is_copy else None
            if entry.path and (found := Surveyor(fs=self._fs).at(entry.path, copy_of=copy_of)):
                return found._replace(name=entry.name, depth=entry.depth)
        return None

    def _open(self, listed: Checkpoint | None, stack: contextlib.ExitStack) -> Save | None:
        with contextlib.suppress(*TROUBLE):
            save = listed and stack.enter_context(open_save(listed, fs=self._fs))
            if save:
                stack.callback(save.dismantle)
                return save if status_of(save.all_findings()) in SERVABLE else None
        return None


def sketch_of(save: Save) -> Sketch:
    """Sample a save's weights, and remember the sketch for the saves after it."""
    made = sketch.of(save)
    with _sketching:
        _sketches[save.checkpoint.name, save.checkpoint.stamp] = made
    return made
