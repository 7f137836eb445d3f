"""What the page needs of the daemon."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ckptd.server.page.addresses import Addresses
from ckptd.server.page.tensors import Contents
from ckptd.store.catalog import Catalog
from ckptd.store.history_book import HistoryBook
from ckptd.store.ledger import Ledger
from ckptd.store.record import Record
from ckptd.store.space import Usage
from ckptd.types.fleet import FollowerStatus
from ckptd.types.manifest import MirrorFile
from ckptd.types.run import Run


class Trouble(NamedTuple):
    """Something that is wrong with the daemon itself."""

    title: str
    detail: str
    remedy: str
    since: float | None = None


class Original(NamedTuple):
    """The trainer's own files of a save. It is empty if they are no longer as they were judged."""

    files: Sequence[MirrorFile] = ()
    contents: Contents | None = None
    is_being_read: bool = False


class Source(Protocol):
    """The page's view of the daemon, through which nothing changes. Event loop only."""

    catalog: Catalog  # the cluster's, if there is one
    ledger: Ledger
    history: HistoryBook
    addresses: Addresses

    def usage(self) -> Usage: ...
    def troubles(self) -> list[Trouble]: ...
    def followers(self) -> list[FollowerStatus]: ...

    def endangered(self) -> list[Run]:
        """Return the runs that have a hazard, with what gone nodes have left of them."""

    def writing(self) -> Mapping[str, list[str]]:
        """Return the names of the saves that have no verdict yet, by run."""

    def older(self) -> Mapping[str, list[str]]:
        """Return, by run and newest first, the saves from before the store that are left unread."""

    def path_of(self, record: Record) -> str | None:
        """Return the path of the trainer's own file or directory, if this node has it."""

    async def original(self, record: Record) -> Original: ...
