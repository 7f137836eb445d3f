"""Which links in a directory checkpoint are followed.

Whoever can write beside a trainer can link to any file, and what is followed is copied and served.
"""

import os
import stat

from ckptd.formats import foreign
from ckptd.layouts import names, side_files
from ckptd.layouts.filesystem import DirEntry
from ckptd.layouts.kinds import pretrained
from ckptd.system import places

_LARGEST_SIDE_FILE_BYTES = 256 << 20


def adds_nothing(link: DirEntry, directory: str) -> bool:
    """Whether it leads nowhere, to a folder of the same save, or to another step."""
    real = os.path.realpath(link.path)
    if not os.path.isdir(real):
        return not os.path.exists(real)
    return places.below(directory, real) is not None or names.may_be_step(os.path.basename(real))


def may_follow(link: DirEntry, directory: str, top: str | None, is_asked_for: bool) -> bool:
    """Whether what a link leads to is a part of the save in a directory. Raises OSError.

    Outside the watched directory `top`, the link must be this user's, and the file must be what the
    link calls it. Unless it is weights, it must also be small, and a loader's file or not private.
    """
    status, (folder, leaf) = link.stat(), os.path.split(os.path.realpath(link.path))
    if not stat.S_ISREG(status.st_mode):
        return False
    is_hidden = leaf.startswith(".") and leaf != link.name
    if (is_hidden or side_files.is_credential(leaf)) and not is_asked_for:
        return False
    if places.below(top or os.path.dirname(places.absolute(directory)), link.path) is not None:
        return True
    if top and link.stat(follow_symlinks=False).st_uid != os.geteuid():
        return False
    is_the_same = leaf == link.name or os.path.basename(folder) == "blobs"  # the Hub's cache
    if foreign.is_checkpoint_name(link.name) or pretrained.WEIGHTS.fullmatch(link.name):
        return is_asked_for or is_the_same or foreign.is_checkpoint_name(leaf) or not top
    is_open = status.st_mode & (stat.S_IRGRP | stat.S_IROTH) or side_files.is_known(link.name)
    is_small = status.st_size <= _LARGEST_SIDE_FILE_BYTES
    return is_asked_for or bool(is_the_same and is_open and is_small)
