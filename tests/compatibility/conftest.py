import pytest
from released import RELEASES, Code, NotInHistory
from services import Etcd

OLDER = [pytest.param(path, marks=pytest.mark.slow) for path in RELEASES[:-1]]


@pytest.fixture(scope="session", params=[*OLDER, RELEASES[-1]], ids=lambda path: path.name)
def release(request):
    """The directory that records one release. `make test` takes only the newest."""
    return request.param


@pytest.fixture(scope="session")
def released_code(release, tmp_path_factory):
    commit = (release / "commit").read_text().strip()
    try:
        return Code.from_history(commit, tmp_path_factory.mktemp("code"))
    except NotInHistory as error:
        pytest.skip(f"{error}. In a shallow clone, run `git fetch --unshallow`.")


@pytest.fixture(scope="session")
def shared_etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd") / "data") as server:
        yield server
