"""The zip that `torch.save` writes: `data.pkl`, and one record for each storage."""

import re

from zlib_ng import zlib_ng

from ckptd.formats import foreign, limits, zip_cut, zip_read, zip_write
from ckptd.formats.description import Copy, Description, OtherFormat, Plan, Storage, damage
from ckptd.formats.pickles import retag
from ckptd.formats.pickles.saved import interpret, parse_record
from ckptd.formats.reader import Reader
from ckptd.formats.zip_read import Record
from ckptd.types.findings import finding
from ckptd.types.report import Finding

_TORCH_RECORD = re.compile(
    r"[^/]*/(data\.pkl|data/\d+|byteorder|version|\.format_version|\.data/\w+)$"
)
_BEFORE_STORAGES = ("data.pkl", ".format_version", ".storage_alignment", "byteorder")
_LONGEST_SETTING_BYTES = 64
_OTHER_ARCHIVES = {
    "constants.pkl": ("torchscript", "a TorchScript archive"),
    "model.json": ("torchscript", "a TorchScript archive in the obsolete model.json layout"),
    "archive_format": ("torch-export", "a torch.export archive"),
    "serialized_exported_program.json": ("torch-export", "a torch.export archive"),
    ".data/extern_modules": ("torch-package", "a torch.package archive"),
}


def matches(head: bytes) -> bool:
    return head.startswith(zip_read.LOCAL_MAGIC)


def announces(head: bytes) -> bool:
    """Whether the first record is one of torch's, which sets this apart from any other zip."""
    length = int.from_bytes(head[26:28], "little")
    first = zip_read.decode_name(head[zip_read.LOCAL.size :][:length])
    return matches(head) and _TORCH_RECORD.match(first) is not None


def describe(reader: Reader, file_name: str) -> Description:
    directory = zip_read.read_directory(reader)
    if directory is None:
        if announces(reader.read(0, 1024)) or foreign.is_checkpoint_name(file_name):
            raise zip_cut.explain(reader)
        if reader.size_bytes < 1024:  # it may be cut within the name of its first record
            raise zip_cut.explain(reader)
        raise OtherFormat("zip", "a zip archive that torch did not write")
    archive = _Archive(reader, *directory, file_name)

    pickle_record = archive.records["data.pkl"]
    limits.enforce("The pickle's size in bytes", pickle_record.size_bytes, limits.PICKLE_BYTES)
    pickle = parse_record(archive.read("data.pkl"), pickle_record.offset)
    saved = interpret(pickle, legacy=False, base=pickle_record.offset)
    if not archive.setting(".data/version", archive.setting("version", "")).strip().isdecimal():
        raise damage("missing_data", "The zip has no usable 'version' record, which torch needs.")
    byte_order = archive.setting("byteorder", "little")
    if byte_order not in ("little", "big"):
        message = "The 'byteorder' record says neither little nor big."
        raise damage("malformed", message, offset=archive.records["byteorder"].offset)

    used = {f"data/{key}": storage for key, storage in saved.storages.items()}
    faults = [fault for item in used.items() if (fault := archive.place(*item))]
    others = {n: Storage(n, r.size_bytes) for n, r in archive.records.items() if n not in used}
    del others["data.pkl"]
    for name, storage in others.items():
        archive.place(name, storage)

    def plan() -> Plan:
        data = retag.to_cpu(pickle)
        if data == pickle.data and archive.is_mappable():
            return [Copy(0, reader.size_bytes)]
        return archive.rewrite(data, list(used))

    return Description(
        saved.tensors,
        [*used.values(), *others.values()],
        plan,
        faults + saved.notes,
        saved.step,
        checksummed=archive.checksummed,
        big_endian=byte_order == "big",
    )


class _Archive:
    """The records of a torch zip, by their names below its one top folder."""

    def __init__(
        self, reader: Reader, records: list[Record], directory_offset: int, file_name: str
    ) -> None:
        self._reader = reader
        self._top = records[0].name.partition("/")[0] + "/" if records else ""
        files = [record for record in records if not record.name.endswith("/")]
        self.records = {record.name.removeprefix(self._top): record for record in files}
        self.checksummed = any(record.crc for record in records)

        for marker, (format, what) in _OTHER_ARCHIVES.items():
            if marker in self.records:
                raise OtherFormat(format, what)
        if not any(_TORCH_RECORD.match(r.name) or r.name == "data.pkl" for r in files):
            raise foreign.explain_zip([record.name for record in files], file_name)
        zip_read.locate(reader, records, directory_offset)
        if stray := next((r for r in records if not r.name.startswith(self._top)), None):
            raise damage(
                "malformed",
                f"The zip's records do not share one top folder: '{stray.name}' lies outside it.",
                offset=stray.header_offset,
                hint="The checkpoint was probably unzipped and zipped again. Use the original.",
            )
        if len(self.records) < len(files):
            raise damage(
                "malformed", "The zip has two records of one name.", offset=directory_offset
            )
        if "data.pkl" not in self.records:
            raise damage(
                "missing_data",
                "The zip was closed properly, but its 'data.pkl' record was never written.",
                hint="torch.save raised while pickling. Look for the exception in the "
                "trainer's log, remove what cannot be pickled and save again.",
            )

    def read(self, name: str) -> bytes:
        record = self.records[name]
        data = zip_read.read_record(self._reader, record)
        if self.checksummed and (crc := zlib_ng.crc32(data)) != record.crc:
            message = f"Record '{name}' has CRC-32 {crc:08x}, but was saved with {record.crc:08x}."
            raise damage("checksum_mismatch", message, offset=record.offset)
        return data

    def setting(self, name: str, default: str) -> str:
        if name not in self.records:
            return default
        too_long = self.records[name].size_bytes > _LONGEST_SETTING_BYTES
        return "" if too_long else self.read(name).decode("ascii", "replace")

    def place(self, name: str, storage: Storage) -> Finding | None:
        """Point a storage at its record, or say why it has none."""
        record = self.records.get(name)
        if record is None:
            message = (
                f"The zip was closed properly, but record '{name}' of {storage.label} is absent."
            )
            return finding("missing_data", message, tensor=storage.tensor_name)
        if record.size_bytes != storage.size_bytes:
            return finding(
                "missing_data" if record.size_bytes < storage.size_bytes else "malformed",
                f"Record '{name}' has {record.size_bytes:,} bytes, "
                f"but {storage.label} needs {storage.size_bytes:,}.",
                offset=record.offset,
                tensor=storage.tensor_name,
            )
        storage.offset, storage.deflated_bytes = record.offset, record.deflated_bytes
        storage.crc = record.crc if self.checksummed else None
        return None

    def alignment(self) -> int:
        text = self.setting(".storage_alignment", "")
        return int(text) if text.isdecimal() and 0 < int(text) <= 1 << 15 else 64

    def is_mappable(self) -> bool:
        """`torch.load(mmap=True)` returns garbage for a record that is compressed."""
        alignment = self.alignment()
        return all(
            record.deflated_bytes is None and record.offset % alignment == 0
            for record in self.records.values()
        )

    def rewrite(self, pickle: bytes, storage_names: list[str]) -> Plan:
        def member(name: str) -> zip_write.Member:
            record = self.records[name]
            if name == "data.pkl":
                crc = zlib_ng.crc32(pickle) if self.checksummed else 0
                return zip_write.Member(record.name, crc, pickle)
            content = Copy(record.offset, record.size_bytes, record.deflated_bytes is not None)
            return zip_write.Member(record.name, record.crc, content)

        order = dict.fromkeys([*_BEFORE_STORAGES, *storage_names, *self.records])
        return zip_write.lay_out((member(n) for n in order if n in self.records), self.alignment())
