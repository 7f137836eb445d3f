"""The zip that `torch.save` and `torch.jit.save` write: pickles, and a record for each storage."""

import contextlib

from ckptd.formats import foreign, torchscript, zip_cut, zip_read
from ckptd.formats.description import Copy, Description, OtherFormat, Plan, Refusal, Storage, damage
from ckptd.formats.pickles import opcodes, retag
from ckptd.formats.pickles.nodes import Pickle
from ckptd.formats.pickles.saved import interpret, parse_record
from ckptd.formats.reader import Reader
from ckptd.formats.zip_archive import TORCH_RECORD, Archive
from ckptd.types.errors import CkptdError
from ckptd.types.findings import finding
from ckptd.types.report import Severity

_PICKLES = ("data", "constants", "traced_inputs")  # each has a folder of storages under its name


def matches(head: bytes) -> bool:
    return head.startswith(zip_read.LOCAL_MAGIC)


def announces(head: bytes) -> bool:
    """Whether the first record is one of torch's, which sets this apart from any other zip."""
    length = int.from_bytes(head[26:28], "little")
    first = zip_read.decode_name(head[zip_read.LOCAL.size :][:length])
    is_torchs = TORCH_RECORD.match(first) or (
        "/extra/" in first and head[30 + length :][:2] == b"FB"
    )
    return matches(head) and bool(is_torchs)


def describe(reader: Reader, file_name: str, *, swap: bool = False) -> Description:
    try:
        directory = zip_read.read_directory(reader)
        if directory is None:
            named = announces(reader.read(0, 1024)) or foreign.is_checkpoint_name(file_name)
            if named or reader.size_bytes < 1024:  # it may be cut within its first record's name
                raise zip_cut.explain(reader)
            raise OtherFormat("zip", "a zip archive that torch did not write")
        archive = Archive.whole(reader, *directory, file_name)
        description = _describe(reader, archive, file_name, swap)
        if not archive.setting(".data/version", archive.setting("version", "")).strip().isdecimal():
            raise damage(
                "missing_data", "The zip has no usable 'version' record, which torch needs."
            )
        return description
    except Refusal as refusal:
        refusal.remains = lambda: _describe(reader, Archive.remains(reader), file_name, swap)
        raise


def _describe(reader: Reader, archive: Archive, file_name: str, swap: bool) -> Description:
    if "data.pkl" not in archive.records:
        raise damage(
            "missing_data",
            "The zip was closed properly, but its 'data.pkl' record was never written.",
            hint="torch.save raised while pickling. Look for the exception in the "
            "trainer's log, remove what cannot be pickled and save again.",
        )
    byte_order = archive.setting("byteorder", "")
    if byte_order not in ("little", "big") and "byteorder" in archive.records:
        message = "The 'byteorder' record says neither little nor big."
        raise damage("malformed", message, offset=archive.records["byteorder"].offset)
    if swap and byte_order == "little":
        raise CkptdError(
            f"{file_name} says that it is little-endian, so --byteorder big would ruin it."
        )

    is_script = "constants.pkl" in archive.records
    if not is_script and any(name.startswith("code/__torch__") for name in archive.records):
        raise damage("missing_data", "The TorchScript archive has no 'constants.pkl' record.")
    folders = [
        name for name in _PICKLES[: 3 if is_script else 1] if f"{name}.pkl" in archive.records
    ]
    pickles, mended = _parse(archive, folders, swap)
    saved = {
        f: interpret(pickles[f], legacy=False, base=archive.records[f"{f}.pkl"].offset)
        for f in folders
    }
    filled = folders[:2]  # torch leaves the records of traced inputs empty
    used = {
        f"{f}/{key}": view.storage
        for f in filled
        for key, view in saved[f].storages.items()
        if view.device != "meta"
    }
    faults = [fault for item in used.items() if (fault := archive.place(*item))]
    parsed = {f"{folder}.pkl" for folder in folders}
    literals = _mend_debug_pickles(archive) if mended else {}
    others = {
        n: Storage(n, r.size_bytes)
        for n, r in archive.records.items()
        if n not in used and n not in parsed
    }
    if swap:
        literals["byteorder"] = b"little"
    for name, storage in others.items():
        archive.place(name, storage)

    def plan() -> Plan:
        retagged = {f"{folder}.pkl": retag.to_cpu(pickle) for folder, pickle in pickles.items()}
        unchanged = all(
            retagged[f"{folder}.pkl"] == pickle.data for folder, pickle in pickles.items()
        )
        if unchanged and not swap and archive.is_mappable():
            return [Copy(0, reader.size_bytes)]
        return archive.rewrite(literals | retagged, used, swap=swap)

    top = saved["data"]
    description = Description(
        top.tensors,
        [*used.values(), *(storage for name, storage in others.items() if name not in literals)],
        plan,
        faults + top.notes,
        top.step,
        top.root,
        checksummed=archive.checksummed,
        big_endian=swap or byte_order == "big",
        order_is_known=bool(byte_order),
    )
    if is_script:
        torchscript.extend(description, archive, saved, file_name)
    return description


def _parse(archive: Archive, folders: list[str], swap: bool) -> tuple[dict[str, Pickle], bool]:
    """The pickles by folder, and whether their operands had to be swapped."""

    def parse(folder: str, mend: bool) -> Pickle:
        name = f"{folder}.pkl"
        offset = archive.records[name].offset
        try:
            data = archive.read(name)
        except Refusal as mismatch:
            if mismatch.finding.code == "checksum_mismatch":
                try:
                    parse_record(archive.read(name, verify=False), offset)
                except Refusal as fault:
                    mismatch.opcodes = fault.opcodes
            raise
        data = (opcodes.swap_operands(data) or data) if mend else data
        return parse_record(data, offset, len(archive.records))

    try:
        return {folder: parse(folder, False) for folder in folders}, False
    except Refusal as refusal:
        if refusal.finding.code != "malformed":
            raise
        pickles = None
        with contextlib.suppress(Refusal):
            pickles = {folder: parse(folder, True) for folder in folders}
        if pickles is None:
            raise
        if swap:
            return pickles, True
        message = f"{refusal.finding.message} It does parse with its lengths read as big-endian."
        refusal.finding = finding(
            "byte_order", message, severity=Severity.INVALID, offset=refusal.finding.offset
        )
        raise


def _mend_debug_pickles(archive: Archive) -> dict[str, bytes]:
    names = [name for name in archive.records if name.endswith(".debug_pkl")]
    return {name: data for name in names if (data := opcodes.swap_operands(archive.read(name)))}
