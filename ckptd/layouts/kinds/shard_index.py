"""The index of a sharded model, such as `model.safetensors.index.json`, against its shards."""

import posixpath
import re
from collections import defaultdict

from ckptd.formats import limits
from ckptd.formats.pickles import tree
from ckptd.layouts.folder import Folder
from ckptd.layouts.save import Member, Save
from ckptd.types.text import listing, shorten


def check(save: Save, folder: Folder, paths: list[str]) -> list[str]:
    """Check the shards against their index, and return those that are there.

    `paths` starts with the index, if there is one.
    """
    index, *present = paths
    if not index.endswith(".json"):
        save.require(
            re.sub(r"-\d+-of-\d+", "", index) + ".index.json", "it is written after the last shard"
        )
        return paths
    save.members[index].is_vouched_for = True
    weight_map = (save.json(index) or {}).get("weight_map")
    if not (type(weight_map) is dict and all(type(file) is str for file in weight_map.values())):
        if not save.members[index].refusal:
            save.report(
                "malformed", f"{index} has no weight_map from tensor names to files.", index
            )
        return present
    limits.enforce("The number of tensors", len(weight_map), limits.TENSORS)
    keys_by_shard: dict[str, list[str]] = defaultdict(list)
    for key, file in weight_map.items():
        keys_by_shard[file].append(key)

    shards: dict[str, Member] = {}
    holders = {}
    for file, keys in sorted(keys_by_shard.items()):
        path = folder.prefix + posixpath.normpath(file)
        if posixpath.isabs(file) or ".." in file.replace("\\", "/").split("/"):
            hint = "ckptd does not follow it. Save the model again."
            save.report(
                "malformed",
                f"{index} points outside its directory, at {shorten(file)}.",
                index,
                hint=hint,
            )
        elif path not in shards and save.require(path, f"the index puts {listing(keys, 2)} in it"):
            shards[path] = save.members[path]
            if (description := save.weights(path)) and not save.members[path].refusal:
                held = {tree.unescape_key(key or "") for key, _ in tree.entries(description.root)}
                if absent := [key for key in keys if key not in held]:
                    save.mixed(
                        f"The index puts {listing(absent, 3)} in {path}, which lacks them.",
                        path,
                        tree.escape_key(absent[0]),
                    )
                holders[path] = held
    for key, file in weight_map.items():
        if folder.prefix + posixpath.normpath(file) not in holders:
            save.absent[tree.escape_key(key)] = f"{shorten(file)} is missing or damaged"
    for path, held in holders.items():  # the loader would take whichever it read last
        if twice := sorted(
            k
            for k in held
            if k in weight_map and folder.prefix + posixpath.normpath(weight_map[k]) != path
        ):
            save.report(
                "mixed_save",
                f"{path} holds {listing(twice, 3)}, which the index puts in another shard.",
                path,
            )
    if not weight_map:
        save.report("no_weights", f"{index} lists no tensors.", index)
    save.ignore([path for path in present if path not in shards], "which the index does not name")
    save.markers.append((save.members[index], list(shards.values())))
    return list(shards)
