import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("judge")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checker():
    """Checks with the load test too, sharing one warm worker."""
    from ckptd.verify.offline import Checker

    with Checker(load=True) as checker:
        yield lambda path: checker.file(str(path))
