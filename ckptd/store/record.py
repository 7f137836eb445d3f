"""What the store remembers about one save."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from enum import StrEnum

from ckptd.layouts import names
from ckptd.layouts.order import Rank
from ckptd.types.report import Report, report_from_dict
from ckptd.types.stamp import Stamp


class Source(StrEnum):
    """What has become of the trainer's file."""

    PRESENT = "present"
    REPLACED = "replaced"
    DELETED = "deleted"
    ABSORBED = "absorbed"  # it turned out to be a part of a directory checkpoint


@dataclass(eq=False)
class Record:
    report: Report
    rank: Rank
    stamp: Stamp
    tensor_names_digest: str
    is_directory: bool
    source: Source = Source.PRESENT
    is_stale: bool = False  # it is to be judged again, though its source has not changed
    series: str = field(init=False)

    def __post_init__(self) -> None:
        self.series = names.series_of(self.name)

    @property
    def name(self) -> str:
        return self.rank.name

    @property
    def home(self) -> str:
        return names.home_of(self.name, self.is_directory)

    @property
    def is_gone(self) -> bool:
        return self.source in (Source.DELETED, Source.ABSORBED)

    @property
    def version(self) -> str:
        """Empty if the source was not fully read. A name has at most one such record."""
        return self.report.version or ""

    def encode(self) -> bytes:
        report = self.report.to_dict()
        del report["mirrored"], report["source_exists"]  # the catalog works these out
        content = {
            "report": report,
            "rank": self.rank._asdict(),
            "stamp": self.stamp._asdict(),
            "tensor_names_digest": self.tensor_names_digest,
            "is_directory": self.is_directory,
            "source": self.source,
        }
        return json.dumps(content).encode()

    @classmethod
    def decode(cls, data: bytes) -> Record:
        """Raise ValueError if the bytes are not a record."""
        try:
            content = json.loads(data)
            rank = Rank(**content["rank"])
            return cls(
                report_from_dict(content["report"]),
                rank._replace(progress=tuple(rank.progress)),
                Stamp(**content["stamp"]),
                content["tensor_names_digest"],
                content["is_directory"],
                Source(content["source"]),
            )
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"bad field {error}") from None
