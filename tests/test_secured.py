"""The deployment's broker: TLS, SCRAM and ACLs, invitations, signatures and revocation."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import sqlite3
import uuid
import zlib
from collections import Counter

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAuthorizationFailedError
from crowd import busy_tape, differences, read, rows_of, settle, spool, stored
from desk import Launch
from dialects import ask
from example import consumer
from harness import Turnlog, wait_for
from tape import Tape, fold

from turnlog.agents.doorman import Doorman
from turnlog.cli import certificates
from turnlog.cli.access import order
from turnlog.proxy_edge.shipper import Shipper
from turnlog.proxy_edge.spool import waiting
from turnlog.sinks import unreadable
from turnlog.topics import codec, invitation, kafka
from turnlog.topics.errors import UserError
from turnlog.topics.kafka import Outgoing
from turnlog.topics.logins import READ, WRITE, Right
from turnlog.topics.records import Forget, Retry
from turnlog.topics.rows import Changes, Generations
from turnlog.topics.security import Refused
from turnlog.topics.settings import Settings
from turnlog.topics.signing import Incoming, Signer

ADA, BOB = "ada@example.com", "bob@example.com"
REJECTIONS = "SELECT * FROM rejections"


def said(user, text):
    tape = Tape(user)
    tape.launches = zlib.crc32(text.encode())  # a stream of its own
    tape.relaunch()
    ask(tape, "anthropic", text, "Done.", {"session-id": text.split()[0]})
    return tape.messages


def prompts(machine):
    items = read(machine)["items"].values()
    return sorted((item["user_id"], item["text"][:20]) for item in items if item["kind"] == "prompt")


def ship(laptop, messages, shipper=None):
    """Returns the shipper, with its connection open."""
    spool(laptop, Settings(laptop.env).user, messages)
    shipper = shipper or Shipper(Settings(laptop.env))
    assert shipper.drain(60), shipper.trouble
    return shipper


def send(settings, *messages):
    async def sending():
        async with kafka.publishing(settings) as publisher:
            await publisher.publish(messages)

    asyncio.run(sending())


def rejections(machine):
    with stored(machine) as tables:
        return {(row["invitation"], row["cause"]): row["messages"] for row in tables.db.rows(REJECTIONS)}


def rebuild(team, postgres):
    """A machine that reads a new database, which a worker has filled from the raw topic."""
    team.workers[0].process.terminate()  # it leaves while the next one starts
    url = postgres.create_database(team.topic_prefix.replace("-", "_"))
    team.start_worker(TURNLOG_DATABASE_URL=url)
    assert team.workers[0].process.wait(60) == 0
    machine = team.laptop(**team.broker.login("admin"), TURNLOG_DATABASE_URL=url)

    def offsets(machine):
        with stored(machine) as tables:
            return tables.db.rows("SELECT * FROM offsets WHERE topic LIKE ? ORDER BY partition", ["%.raw"])

    wait_for(lambda: offsets(machine) == offsets(team.admin), "the rebuild")
    return machine


def wait_for_rows(machine, wanted):
    def equal():
        assert not differences(read(machine), wanted)
        return True

    wait_for(equal, "the rows")


def test_a_laptop_writes_only_as_its_user_and_only_until_it_is_revoked(secured_team, postgres, tmp_path):
    team, file = secured_team, tmp_path / "ada.invitation"
    admin, raw = team.admin, kafka.topic_name(team.settings, "raw")
    done = admin.run("invite", ADA, "--output", file, "--note", "ThinkPad")
    first = invitation.read(file)
    assert first.kafka_password not in done.stdout + done.stderr
    assert os.name == "nt" or file.stat().st_mode & 0o077 == 0
    ada, second, bob = team.stranger("ada"), team.invited(ADA), team.invited(BOB)
    ada.env["TURNLOG_INVITATION"] = file.read_text()
    settings = Settings(ada.env)

    # What it captured before it was invited is its user's too.
    spool(ada, "guess@laptop", said("guess@laptop", "earlier"))
    with Launch(ada) as launch:
        launch.ask("live", session="live")
        assert not launch.finish()
    large = said(BOB, text := "large " + random.Random(0).randbytes(1_000_000).hex(" ", 4))
    assert len(large) > 1
    ship(bob, large[:1] + said(BOB, "unwanted"))

    async def reading():
        reader = AIOKafkaConsumer(**kafka.connection(settings), auto_offset_reset="earliest")
        async with reader:
            reader.assign([TopicPartition(raw, first.partition)])
            await asyncio.wait_for(reader.getone(), 30)

    with pytest.raises(TopicAuthorizationFailedError):
        asyncio.run(reading())
    for topic in ("keys", "items"):
        with pytest.raises(Refused, match=f"lacks a right on the topic .*{topic}"):
            send(settings, Outgoing(topic, ADA, b"{}"))

    def signed(key, value, signer=Signer(first.signing_key)):  # noqa: B008
        return Outgoing("raw", key, value, signer.headers(raw, key, value))

    [forged], [own] = said(BOB, "forged"), said(ADA, "under another key")
    foreign = [forged, large[1][:-1], *order(Forget(whole_user=True), BOB, "*"), *order(Retry(), BOB, "x")]
    send(
        settings,
        *(signed(key, value) for key in (ADA, BOB) for value in foreign),
        signed(BOB, own),
        signed(ADA, json.dumps({"user": BOB, "session": "x"}).encode()),
        signed(BOB, forged, Signer()),
        signed(ADA, own)._replace(value=forged),
        Outgoing("raw", BOB, forged),
    )
    ship(bob, large[1:])

    # No worker has run yet: all of this is judged after the revocation.
    connected = ship(ada, said(ADA, "last"))
    assert f"Revoked {first.id} of {ADA}" in admin.run("revoke", first.id).stdout
    wait_for(lambda: "revoked" in trouble(settings), "the brokers to learn of it")
    spool(ada, ADA, said(ADA, "too late"))
    assert not connected.drain(60, patient=True)
    assert connected.refused and "revoked" in connected.trouble
    assert waiting(settings, "team") == 1
    shutil.rmtree(ada.home)  # so that this shipper has no more to do
    # Its key is void too, with any login, on any partition, and dated as early as it may be.
    [late] = said(ADA, "backdated")
    send(team.settings, *(signed(ADA, late)._replace(partition=each) for each in range(3)))
    ship(second, said(ADA, "other laptop"))

    worker = team.start_worker()
    wait_for(lambda: (BOB, "unwanted") in prompts(admin), "the session")
    admin.run("forget", "session", "unwanted", "--yes")
    settle(admin)
    assert prompts(admin) == [
        *((ADA, each) for each in ("earlier", "last", "live", "other laptop")),
        (BOB, text[:20]),
    ]
    assert rejections(admin) == {
        (first.id, "it names another user"): 9,
        (first.id, "its head cannot be read"): 1,
        (first.id, "it came after the revocation"): 3,
        ("", "its key is of no invitation"): 1,
        ("", "its signature does not match"): 1,
        ("", "it is not signed"): 1,
    }
    assert not read(admin)["dead_letters"]

    # A worker that is running learns of a new key. The administrator may resend what names any user.
    ship(team.invited("eve@example.com"), said("eve@example.com", "new"))
    with stored(admin) as tables, tables.db.transaction():
        unreadable.keep(tables.db, [unreadable.Unreadable("an old bug", *said(BOB, "retried"))])
    with_database = {"TURNLOG_DATABASE_URL": team.database_url}
    assert "speaks only for" in second.run("dead", "retry", env=with_database, check=False).stderr
    admin.run("dead", "retry", env={"TURNLOG_REQUIRE_SIGNATURES": "false"})
    settle(admin)
    assert {(BOB, "retried"), ("eve@example.com", "new")} < set(prompts(admin))
    assert f"{first.id} (it names another user): 9" in admin.run("status").stdout
    for secret in (team.env["TURNLOG_KAFKA_PASSWORD"], first.kafka_password, first.signing_key):
        assert secret not in worker.log

    rebuilt = rebuild(team, postgres)
    wait_for_rows(rebuilt, read(admin))
    assert rejections(rebuilt) == rejections(admin)


def trouble(settings):
    async def connecting():
        async with kafka.publishing(settings) as publisher:
            await publisher.require("raw")

    try:
        asyncio.run(connecting())
    except Refused as error:
        return str(error)
    return ""


def test_each_refusal_reads_as_what_it_is(secured_team):
    team = secured_team
    laptop = team.invited(ADA)
    team.add_login("idle", "secret", [])
    other = certificates.certificate_of(certificates.new_authority())
    cases = {
        "password is wrong": {"TURNLOG_KAFKA_PASSWORD": "not this one"},
        "certificate that cannot be trusted": {"TURNLOG_KAFKA_CA": other},
        "Hostname mismatch": {"TURNLOG_KAFKA": team.broker.address.replace("127.0.0.1", "localhost")},
        "takes no SCRAM-SHA-256 login": {"TURNLOG_KAFKA_MECHANISM": "SCRAM-SHA-256"},
        "lacks a right on the topic other.raw": {"TURNLOG_TOPIC_PREFIX": "other"},
        "the login idle lacks": {"TURNLOG_KAFKA_USERNAME": "idle", "TURNLOG_KAFKA_PASSWORD": "secret"},
        "has no TLS on that port": {"TURNLOG_KAFKA": team.broker.local},
        "cannot read kafka_ca": {"TURNLOG_KAFKA_CA": "missing.pem"},
    }
    for cause, variables in cases.items():
        machine = Turnlog(team.folder / uuid.uuid4().hex, **variables)
        machine.env["TURNLOG_INVITATION"] = Settings(laptop.env).invitation.line()
        spool(machine, ADA, said(ADA, "waits"))
        shipper = Shipper(Settings(machine.env))
        assert not shipper.drain(60, patient=True)
        assert shipper.refused and cause in shipper.trouble
        assert "not this one" not in shipper.trouble
        shutil.rmtree(machine.home)  # so that this shipper has no more to do

    bare = {"TURNLOG_HOME": str(team.folder), "TURNLOG_KAFKA": team.broker.address}
    assert "wants TLS" in trouble(Settings(bare))
    assert "wants a login" in trouble(Settings(bare | {"TURNLOG_KAFKA_CA": team.settings.kafka_ca}))
    assert laptop.run("status").stderr == ""
    wrong = team.laptop(TURNLOG_KAFKA_PASSWORD="not this one").run("worker", check=False)
    assert "refused the login worker" in wrong.stderr.splitlines()[-1]
    assert "not this one" not in wrong.stderr


def test_a_cluster_that_gives_no_admin_rights(secured_team):
    """Its topics and logins are made for it. The lead may only write two topics, and read the keys."""
    team = secured_team
    raw, keys = (kafka.topic_name(team.settings, topic) for topic in ("raw", "keys"))
    team.add_login("lead", "secret", [Right(WRITE, raw), Right(WRITE, keys), Right(READ, keys)])
    team.add_login("laptops", "shared", [Right(WRITE, raw)])
    lead = team.laptop(TURNLOG_KAFKA_USERNAME="lead", TURNLOG_KAFKA_PASSWORD="secret")
    wait_for(lambda: not trouble(Settings(lead.env)), "the login")
    assert "the right Alter on the cluster" in lead.run("invite", ADA, check=False).stderr
    made = invitation.parse(lead.run("invite", ADA, "--login", "laptops", input="shared\r\n").stdout)
    laptop = Turnlog(team.folder / "ada", TURNLOG_INVITATION=made.line(), TURNLOG_USER=ADA)
    connected = ship(laptop, said(ADA, "before"))
    assert "can still write to Kafka" in lead.run("revoke", ADA).stdout
    ship(laptop, said(ADA, "after"), connected)

    async def verdicts():
        async with kafka.inspecting(team.settings) as broker:
            broker.reader.assign([TopicPartition(raw, made.partition)])
            read = [await broker.reader.getone() for _ in range(2)]
        doorman = Doorman(Settings(team.laptop().env))
        try:
            return await doorman.sort(
                [Incoming(raw, m.partition, m.offset, m.value, m.key, m.headers) for m in read]
            )
        finally:
            await doorman.close()

    [admitted], [(rejected, why)] = asyncio.run(verdicts())
    assert (admitted.offset, rejected.offset, why.cause) == (0, 1, "it came after the revocation")
    [listed] = map(json.loads, lead.run("invite", "--list", "--json").stdout.splitlines())
    assert (listed["id"], listed["revoked"]) == (made.id, True)
    with pytest.raises(Refused, match="missing or hidden, and this login lacks the right to create it"):
        asyncio.run(kafka.create_missing_topics(Settings(lead.env)))


def test_the_example_consumer_reads_with_the_deployments_login_for_readers(secured_kafka, tmp_path):
    login, mirror = tmp_path / "reader.login", tmp_path / "mirror.db"
    login.write_bytes(secured_kafka.provision("reader"))
    made, home = json.loads(login.read_bytes()), {"TURNLOG_HOME": str(secured_kafka.root / "admin")}
    reader = Settings(home | {"TURNLOG_KAFKA_USERNAME": "reader", "TURNLOG_KAFKA_PASSWORD": made["password"]})
    wait_for(lambda: "lacks" in trouble(reader), "the login")
    with pytest.raises(Refused, match="the login reader lacks"):
        send(reader, Outgoing("items", ADA, b"{}"))
    news = Generations(serial=7, live=1, kept=[1], newest=1)
    notice = Changes(generation=1, user_id="", session_id="", generations=news).model_dump_json()
    send(Settings(home), Outgoing("items", "", notice.encode()))

    async def following():
        task = asyncio.create_task(consumer.follow(secured_kafka.address, "turnlog", mirror, login))
        await asyncio.sleep(0)  # it makes its tables
        with contextlib.closing(sqlite3.connect(mirror)) as db:
            while not task.done() and db.execute("SELECT serial FROM notice").fetchone() != (7,):
                await asyncio.sleep(0.05)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    mask = os.umask(0o077)
    try:
        asyncio.run(asyncio.wait_for(following(), 60))
    finally:
        os.umask(mask)


def test_a_keys_topic_that_would_expire_is_refused(secured_team):
    async def expiring():
        name = kafka.topic_name(secured_team.settings, "keys")
        async with kafka.inspecting(secured_team.settings) as broker:
            await broker.admin.alter_configs(
                [ConfigResource(ConfigResourceType.TOPIC, name, {"cleanup.policy": "delete"})]
            )

    def refused():
        try:
            secured_team.invite(ADA)
        except UserError as error:
            return "cleanup.policy=compact" in str(error)

    asyncio.run(expiring())
    wait_for(refused, "the new setting")


def test_adding_partitions_in_mid_session_loses_and_doubles_nothing(secured_team, postgres):
    team, names = secured_team, [f"user{number}@example.com" for number in range(50)]
    worker = team.start_worker(wait=False)
    # Kafka's hash would move these to another old partition, and to a new one.
    movers = [
        next(name for name in names if kafka.partition_of(name, 3) != kafka.partition_of(name, 5) in among)
        for among in (range(3), range(3, 5))
    ]
    newcomer = next(name for name in names if kafka.partition_of(name, 5) > 2 and name not in movers)
    tapes = {user: busy_tape(user, 30) for user in (*movers, newcomer)}
    for user in movers:  # the change comes between the parts of one record, in a chain of deltas
        for text in ("small", random.Random(0).randbytes(1_000_000).hex(" ", 4), "small again"):
            ask(tapes[user], "anthropic", text, "Done.", {"session-id": "long"})
    # One has no invitation, and has only this machine's memory of its partition.
    laptops = [team.invited(movers[0]), team.laptop(**team.broker.login("admin"), TURNLOG_USER=movers[1])]
    shippers = [ship(laptop, tapes[laptop.user].messages[:-2]) for laptop in laptops]
    assert codec.split(tapes[movers[0]].messages[-2])[0].part
    worker.wait_until_ready()

    assert team.admin.run("partitions", 5).stdout.endswith("has 5 partitions.\n")

    for laptop, shipper in zip(laptops, shippers, strict=True):
        ship(laptop, tapes[laptop.user].messages[-2:-1])  # a new connection, which sees five partitions
        ship(laptop, tapes[laptop.user].messages[-1:], shipper)  # the old one, which sees three
    assert team.invite(movers[0]).partition == kafka.partition_of(movers[0], 3)
    ship(team.invited(newcomer), tapes[newcomer].messages)

    async def sizes():
        async with kafka.inspecting(team.settings) as broker:
            return {tp.partition: len(span) for tp, span in (await broker.spans("raw")).items() if span}

    expected = Counter()
    for user, tape in tapes.items():
        expected[kafka.partition_of(user, 5 if user == newcomer else 3)] += len(tape.messages)
    assert asyncio.run(sizes()) == expected
    wanted = rows_of(fold([tape.messages for tape in tapes.values()]))
    assert wanted["calls"] and not wanted["dead_letters"]
    wait_for_rows(team.admin, wanted)
    wait_for_rows(rebuild(team, postgres), wanted)
