"""`ckptd latest --server`."""

from ckptd.client.client import Client
from ckptd.types.errors import BadCheckpoint, NoMatch
from ckptd.types.report import ALARMS, SERVABLE


def latest(ref: str, server: str) -> str | None:
    """The name of what a fetch of the ref would bring. None if nothing has been saved whole."""
    with Client(server) as client:
        try:
            report = client._with_version(ref, lambda version: version.report)
        except NoMatch as error:
            if any(each.status in ALARMS | SERVABLE for each in client.ls(ref)):
                raise BadCheckpoint(str(error)) from None
            return None
    return report.name
