import asyncio
import signal
import subprocess
import sys

import kafka_jars
import local_cluster
import local_postgres
import psycopg
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from local_cluster import LocalCluster
from local_process import ClusterError, is_free

SCRIPT = [sys.executable, local_cluster.__file__]


async def write(address, value):
    async with AIOKafkaProducer(bootstrap_servers=address, enable_idempotence=True) as producer:
        await producer.send_and_wait("notes", value)


async def read(address, count):
    async with AIOKafkaConsumer("notes", bootstrap_servers=address, auto_offset_reset="earliest") as consumer:
        return [(await consumer.getone()).value for _ in range(count)]


def execute(url, statement):
    with psycopg.connect(url) as database:
        return database.execute(statement).fetchall()


def test_data_outlives_ctrl_c_and_crashes(tmp_path):
    folder = tmp_path / "with a space"
    command = [*SCRIPT, folder, "--broker", "auto.create.topics.enable=true"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            lines = [script.stdout.readline() for _ in range(2)]
            printed = dict(line.strip().removeprefix("export ").split("=") for line in lines)
            address, url = printed["TURNLOG_KAFKA"], printed["TURNLOG_DATABASE_URL"]
            asyncio.run(write(address, b"first"))  # the topic exists only through the setting above
            with psycopg.connect(url) as database:
                database.execute("CREATE TABLE notes AS SELECT 'naïve' AS text")
            second = subprocess.run([*SCRIPT, folder], capture_output=True, text=True)
        finally:
            script.send_signal(signal.SIGINT)
    assert script.returncode == 0
    assert second.returncode == 1
    assert "running already" in second.stderr

    cluster = LocalCluster(folder)
    assert is_free(cluster.kafka.port)
    assert is_free(cluster.postgres.port)
    with cluster:
        assert cluster.environment == printed
        asyncio.run(write(address, b"second"))
        for service in (cluster.kafka, cluster.postgres):
            service.kill()
            service.start()
        assert asyncio.run(read(address, 2)) == [b"first", b"second"]
        assert execute(url, "SELECT upper(text) FROM notes") == [("NAÏVE",)]


def test_the_database_is_utf8_and_trusts_nobody(database_url):
    assert execute(database_url, "SHOW server_encoding") == [("UTF8",)]
    assert execute(database_url, "SELECT DISTINCT auth_method FROM pg_hba_file_rules") == [("scram-sha-256",)]
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(database_url, password="wrong")


@pytest.mark.parametrize(
    ("find", "advice"),
    [
        (kafka_jars.find_java, "apt install default-jre-headless"),
        (kafka_jars.fetch_jars, "apt install maven"),
        (local_postgres.find_programs, "apt install postgresql"),
    ],
)
def test_a_missing_program_is_named(find, advice, tmp_path, monkeypatch):
    for variable in ("PATH", "JAVA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(local_postgres, "PLACES", [])
    with pytest.raises(ClusterError, match=advice):
        find()
