"""DCP's HuggingFaceStorageWriter with `save_distributed`: each rank's slices, and no index.

Nothing records a tensor's whole shape, so a missing last rank cannot be seen from one save.
"""

import json
import re
from collections import defaultdict

from ckptd.formats.description import Sliced, Tensor
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.tensors import as_counts
from ckptd.layouts import slices
from ckptd.layouts.folder import Folder
from ckptd.layouts.save import Part, Save
from ckptd.layouts.slices import Shape

OWN = re.compile(r"shard-(\d{1,6})-model-(\d{1,5})-of-(\d{1,5})\.safetensors")


def claims(folder: Folder) -> bool:
    return folder.has(OWN)


def check(save: Save, folder: Folder) -> None:
    files, save.is_open_ended = folder.matching(OWN), True
    by_name: dict[str, list[tuple[Shape, Tensor]]] = defaultdict(list)
    for match in files:
        path = folder.prefix + match[0]
        description = save.weights(path)
        save.members[path].is_vouched_for = False
        if description is None:
            continue
        try:
            places = json.loads(description.metadata.get("DCP_SHARDING_INFO", "{}"))
            origins = {key: as_counts(place["saved_offsets"]) for key, place in places.items()}
        except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
            save.report("malformed", f"The DCP_SHARDING_INFO of {path} cannot be read.", path)
            continue
        for tensor in description.tensors:
            origin = origins.get(tree.unescape_key(tensor.name)) or ()
            by_name[tensor.name].append(
                (origin if len(origin) == len(tensor.shape) else (0,) * len(tensor.shape), tensor)
            )

    count = max(int(match[3]) for match in files)
    if absent := sorted(set(range(1, count + 1)) - {int(match[2]) for match in files}):
        message = f"No rank's file is here for model-{absent[0]:05}-of-{count:05}.safetensors."
        save.report("missing_file", message, None)
    is_sound = not any(save.members[folder.prefix + match[0]].refusal for match in files)
    branches = []
    for name, found in by_name.items():
        if len({(tensor.dtype, len(tensor.shape)) for _, tensor in found}) > 1:
            save.mixed(
                f"The slices of tensor '{name}' differ in dtype or in dimensions.",
                folder.prefix + files[0][0],
                name,
            )
            continue
        full = [(origin, t) for origin, t in found if t.elements] or found[:1]
        ends = ([at + size for at, size in zip(origin, t.shape, strict=True)] for origin, t in full)
        sliced = Sliced(found[0][1].dtype, tuple(map(max, zip(*ends, strict=True))), [])
        for _, tensor in found:
            tensor.part = "empty slice"
        for origin, tensor in full:
            slices.add(sliced, name, origin, tensor)
        if is_sound and (
            problem := slices.gap(sliced.shape, {origin: t.shape for origin, t in full})
        ):
            message = f"A rank's file is missing: the slices of tensor '{name}' {problem}."
            save.report("missing_file", message, None, tensor=name)
        branches.append(((tree.unescape_key(name),), slices.simplest(sliced)))
    members = [save.members[folder.prefix + match[0]] for match in files]
    save.parts[folder.steps] = Part(tree.nest(branches), members)
