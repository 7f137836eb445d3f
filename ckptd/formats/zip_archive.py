"""The records of a torch zip, by their names below its one top folder."""

import re

from zlib_ng import zlib_ng

from ckptd.formats import content, dtypes, foreign, limits, zip_cut, zip_read, zip_write
from ckptd.formats.description import Copy, OtherFormat, Plan, Refusal, Storage, damage
from ckptd.formats.reader import Reader
from ckptd.formats.zip_read import Record
from ckptd.types.findings import finding
from ckptd.types.report import Finding

TORCH_RECORD = re.compile(
    r"[^/]*/((data|constants)(\.pkl|/\d+)|byteorder|version|\.format_version|\.data/\w+|code/__torch__.*)$"
)
_BEFORE_STORAGES = ("data.pkl", ".format_version", ".storage_alignment", "byteorder")
_LONGEST_SETTING_BYTES = 64
_LONGEST_DESCRIPTOR_BYTES = 24
_OTHER_ARCHIVES = {
    "model.json": ("torchscript", "a TorchScript archive in the obsolete model.json layout"),
    "archive_format": ("torch-export", "a torch.export archive"),
    "serialized_exported_program.json": ("torch-export", "a torch.export archive"),
    ".data/extern_modules": ("torch-package", "a torch.package archive"),
}


class Archive:
    """A torch zip's records, by their names below its top folder."""

    def __init__(self, reader: Reader, records: list[Record]) -> None:
        self._reader = reader
        self._top = records[0].name.partition("/")[0] + "/" if records else ""
        self.records = {
            r.name.removeprefix(self._top): r for r in records if not r.name.endswith("/")
        }
        self.checksummed = any(record.crc for record in records)
        self._is_closed = False  # it is known to be whole as a container

    @classmethod
    def whole(
        cls, reader: Reader, records: list[Record], directory_offset: int, file_name: str
    ) -> "Archive":
        """Open a zip, and raise unless it is torch's and sound as a container."""
        archive = cls(reader, records)
        files = [record.name for record in records if not record.name.endswith("/")]
        for marker, (format, what) in _OTHER_ARCHIVES.items():
            if marker in archive.records:
                raise OtherFormat(format, what)
        if not any(TORCH_RECORD.match(name) or name == "data.pkl" for name in files):
            raise foreign.explain_zip(files, file_name)
        for _, refusal in zip_read.locate(reader, records, directory_offset):
            raise refusal
        if stray := next((r for r in records if not r.name.startswith(archive._top)), None):
            raise damage(
                "malformed",
                f"The zip's records do not share one top folder: '{stray.name}' lies outside it.",
                offset=stray.header_offset,
                hint="The checkpoint was probably unzipped and zipped again. Use the original.",
            )
        if len(archive.records) < len(files):
            raise damage(
                "malformed", "The zip has two records of one name.", offset=directory_offset
            )
        archive._is_closed = True
        return archive

    @classmethod
    def remains(cls, reader: Reader) -> "Archive":
        """Open whatever records of a damaged zip can be found."""
        try:
            directory = zip_read.read_directory(reader)
        except Refusal:
            directory = None
        if directory is None:
            return cls(reader, zip_cut.recover(reader))
        damaged = {id(record) for record, _ in zip_read.locate(reader, *directory)}
        return cls(reader, [record for record in directory[0] if id(record) not in damaged])

    def read(self, name: str, *, verify: bool = True) -> bytes:
        record = self.records[name]
        limits.enforce(
            f"The size in bytes of record '{name}'", record.size_bytes, limits.PICKLE_BYTES
        )
        data = zip_read.read_record(self._reader, record)
        if verify and self.checksummed and (crc := zlib_ng.crc32(data)) != record.crc:
            message = f"Record '{name}' has CRC-32 {crc:08x}, but was saved with {record.crc:08x}."
            raise damage("checksum_mismatch", message, offset=record.offset)
        return data

    def setting(self, name: str, default: str) -> str:
        if name not in self.records or self.records[name].is_cut:
            return default
        too_long = self.records[name].size_bytes > _LONGEST_SETTING_BYTES
        return "" if too_long else self.read(name).decode("ascii", "replace")

    def place(self, name: str, storage: Storage) -> Finding | None:
        """Point a storage at its record, or say why it has none."""
        record = self.records.get(name)
        if record is None:
            start = "The zip was closed properly, but record" if self._is_closed else "Record"
            message = f"{start} '{name}' of {storage.label} is absent."
            return finding("missing_data", message, tensor=storage.tensor_name)
        if record.is_cut:
            if (
                not record.method
                and record.size_bytes < storage.size_bytes + _LONGEST_DESCRIPTOR_BYTES
            ):
                storage.offset = record.offset
            return None
        if record.size_bytes != storage.size_bytes:
            return finding(
                "missing_data" if record.size_bytes < storage.size_bytes else "malformed",
                f"Record '{name}' has {record.size_bytes:,} bytes, "
                f"but {storage.label} needs {storage.size_bytes:,}.",
                offset=record.offset,
                tensor=storage.tensor_name,
            )
        storage.offset, storage.packed_bytes = record.offset, record.deflated_bytes
        storage.crc = record.crc if self.checksummed else None
        return None

    def alignment(self) -> int:
        text = self.setting(".storage_alignment", "")
        return int(text) if text.isdecimal() and 0 < int(text) <= 1 << 15 else 64

    def is_mappable(self) -> bool:
        """Whether the records are aligned and uncompressed, but for code and extras.

        `torch.load(mmap=True)` returns garbage for a storage that is compressed.
        """
        alignment = self.alignment()
        return all(
            record.deflated_bytes is None and record.offset % alignment == 0
            for name, record in self.records.items()
            if not name.startswith(("code/", "extra/"))
        )

    def rewrite(
        self, literals: dict[str, bytes], storages: dict[str, Storage], *, swap: bool
    ) -> Plan:
        """Plan the zip with these records replaced or added; with `swap`, byte-swapped too."""

        def rewritten(name: str) -> zip_write.NewRecord:
            if name in literals:
                crc = zlib_ng.crc32(literals[name]) if self.checksummed else 0
                return zip_write.NewRecord(self._top + name, crc, [literals[name]])
            record, storage = self.records[name], storages.get(name)
            is_deflated, crc = record.deflated_bytes is not None, record.crc
            copy = Copy(record.offset, record.size_bytes, is_deflated)
            if swap and storage and storage.tensors:
                copy = copy._replace(swap_bytes=dtypes.lookup(storage.tensors[0].dtype).word_bytes)
                crc = self._swapped_crc(storage, copy.swap_bytes) if self.checksummed else 0
            return zip_write.NewRecord(record.name, crc, [copy])

        order = dict.fromkeys([*_BEFORE_STORAGES, *storages, *self.records])
        return zip_write.lay_out(
            (rewritten(n) for n in order if n in self.records or n in literals), self.alignment()
        )

    def _swapped_crc(self, storage: Storage, word_bytes: int) -> int:
        crc = 0
        try:
            for block in content.blocks(self._reader, storage):
                crc = zlib_ng.crc32(content.swapped(block, word_bytes), crc)
        except zip_read.Undecodable:
            return 0  # the pass will find it too, and no mirror is kept
        return crc
