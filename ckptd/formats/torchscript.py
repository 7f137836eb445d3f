"""What a TorchScript, libtorch or tch-rs archive adds to a torch zip. Its code is only searched."""

import re

from ckptd.formats.description import Description
from ckptd.formats.pickles import tree
from ckptd.formats.pickles.nodes import Call, Mapping
from ckptd.formats.pickles.saved import SavedObject
from ckptd.formats.zip_archive import Archive
from ckptd.types.findings import finding
from ckptd.types.text import listing

_GPU_IN_CODE = re.compile(rb"""["'](cuda|mps|xpu)(:\d+)?["']|\.cuda\(""")


def extend(
    description: Description, archive: Archive, saved: dict[str, SavedObject], file_name: str
) -> None:
    description.format = "torchscript"
    root, constants = description.root, saved["constants"]
    # A frozen module keeps its weights here. Its code calls them CONSTANTS.c0, CONSTANTS.c1, ...
    if constants.tensors and type(constants.root) is tuple:
        table = Mapping.of((f"c{index}", node) for index, node in enumerate(constants.root))
        if type(root) is Call:
            root.entries = Mapping(["CONSTANTS", table])
        for tensor in constants.tensors:
            tensor.name = f"CONSTANTS/c{tensor.name}"
        description.tensors += constants.tensors

    names = [name for name in archive.records if name.startswith("code/") and name.endswith(".py")]
    on_gpu, has_methods = [], False
    for name in names:
        code = archive.read(name)
        on_gpu += [name] if _GPU_IN_CODE.search(code) else []
        has_methods |= b"def " in code
    if on_gpu:
        message = f"The TorchScript code names a GPU, in {listing(on_gpu, 3)}."
        hint = "The mirror loads, but running it may need a GPU. Trace or script it on the CPU."
        description.findings.append(finding("cuda_in_code", message, hint=hint))
    if not has_methods and _is_var_store(description) and not file_name.endswith(".ot"):
        message = "This is a libtorch archive of variables, as tch-rs writes, not a state dict."
        hint = "tch-rs chooses its loader by the extension, so name the file .ot."
        description.findings.append(finding("extension_mismatch", message, hint=hint))


def _is_var_store(description: Description) -> bool:
    """Nothing but tensors, in one flat object. libtorch numbers those that have no name."""
    keys = [key or "" for key, _ in tree.entries(description.root)]
    is_flat = keys == [tensor.name for tensor in description.tensors]
    return is_flat and not all(key.isdecimal() for key in keys)
