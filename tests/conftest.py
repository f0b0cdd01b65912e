import os
import shutil
import signal
import uuid

import pytest

pytest.register_assert_rewrite("harness", "team")

from harness import Turnlog  # noqa: E402
from local_cluster import LocalCluster  # noqa: E402
from secured import SecuredKafka, SecuredTeam  # noqa: E402
from team import Team  # noqa: E402

# A shell's background job ignores Ctrl-C, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def no_courier_outlives_its_test(tmp_path):
    """A background shipper ends when its ticket is gone, as when its home is deleted."""
    yield
    for ticket in tmp_path.rglob("shipper.ticket"):
        ticket.unlink()


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The servers behind `kafka` and `postgres`. Each starts when a test first asks for it."""
    folder = tmp_path_factory.mktemp("cluster")
    yield LocalCluster(folder)
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def kafka(cluster):
    """The shared broker. A test that stops it must start it again."""
    with cluster.kafka:
        yield cluster.kafka


@pytest.fixture(scope="session")
def postgres(cluster):
    """The shared database server. A test that stops it must start it again."""
    with cluster.postgres:
        yield cluster.postgres


@pytest.fixture
def database_url(postgres):
    """A new, empty database."""
    name = f"test_{uuid.uuid4().hex[:12]}"
    yield postgres.create_database(name)
    postgres.drop_database(name)


@pytest.fixture
def embedded(tmp_path):
    """A laptop with no server."""
    return Turnlog(tmp_path / "laptop")


@pytest.fixture
def idle_team(tmp_path, kafka, database_url):
    """A team whose first worker has not started, so it has no topics and no tables."""
    with Team(tmp_path / "team", kafka.address, database_url) as team:
        yield team


@pytest.fixture
def team(idle_team):
    """A team with one running worker."""
    idle_team.start_worker()
    return idle_team


@pytest.fixture(scope="session")
def secured_kafka(tmp_path_factory):
    """The deployment's broker, with TLS, SCRAM and ACLs. All tests that need those share it."""
    folder = tmp_path_factory.mktemp("secured")
    with SecuredKafka(folder) as broker:
        yield broker
        broker.kill()  # a clean stop takes seconds
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def secured_team(tmp_path, secured_kafka, database_url):
    """A team on that broker, with its topics and no worker yet: `admin`, `invite(user)`, `invited(user)`."""
    with SecuredTeam(tmp_path / "team", secured_kafka, database_url) as team:
        yield team


@pytest.fixture(params=["embedded", "team"])
def laptop(request):
    """A laptop in each mode."""
    if request.param == "team":
        return request.getfixturevalue("team").laptop()
    return request.getfixturevalue("embedded")


def pytest_sessionfinish(session):
    """In CI a skipped test is a check that silently stopped running, so it fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and (skipped := reporter.stats.get("skipped")):
        reporter.line("")
        for report in skipped:
            reporter.line(f"CI allows no skipped test: {report.nodeid}", red=True)
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
