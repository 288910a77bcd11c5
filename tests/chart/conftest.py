import pytest

from tests.chart.cluster import running_cluster
from tests.support.quick_starts import spare_the_cores  # noqa: F401


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running
