"""Invitations as people pass them on, and the deployment's secrets. No server is needed."""

import os
import sys
import textwrap

import pytest
from dialects import ask
from tape import Tape

from turnlog.cli import certificates, provision
from turnlog.topics import invitation, security
from turnlog.topics.errors import UserError
from turnlog.topics.settings import Settings
from turnlog.topics.signing import Signer

MADE = invitation.Invitation(
    *("0a1b2c", "zoë@example.com", Signer("07" * 32).secret(), 0, "127.0.0.1:1", "team"),
    *(True, "", "SCRAM-SHA-512", "team-0a1b2c", "hunter2-hunter2"),
)
LINE = MADE.line()


@pytest.mark.parametrize(
    "saved",
    [
        LINE.encode(),
        f"{LINE}\r\n".encode("utf-8-sig"),
        f"{LINE}\r\n".encode("utf-16"),
        textwrap.fill(f'"{LINE}"', 72, subsequent_indent="  ").encode(),
    ],
    ids=["bare", "bom", "powershell", "mailed"],
)
def test_an_invitation_in_the_home_gives_the_settings(tmp_path, saved):
    (tmp_path / invitation.FILE).write_bytes(saved)
    (tmp_path / "config.toml").write_text('kafka = "old:9092"\nspool_cap_mb = 5')
    settings = Settings({"TURNLOG_HOME": str(tmp_path), "TURNLOG_USER": "someone else"})
    assert settings.invitation == MADE
    assert (settings.user, settings.kafka, settings.spool_cap_mb) == (MADE.user, MADE.kafka, 5)
    assert MADE.kafka_password not in repr(settings.invitation)


def test_a_damaged_invitation_is_never_taken_and_never_quoted():
    cut = (LINE[:end] for end in range(len(LINE)))
    changed = (LINE[:at] + "AB"[LINE[at] == "A"] + LINE[at + 1 :] for at in range(len(LINE) - 1))
    for text in (*cut, *changed):
        try:
            assert invitation.parse(text) == MADE  # a change to bits that only pad
        except UserError as error:
            assert LINE[25:40] not in str(error)
    with pytest.raises(UserError, match="cut short or damaged"):
        invitation.parse(LINE[:-4])
    with pytest.raises(UserError, match="later release"):
        invitation.parse(LINE.replace("-1.", "-2.", 1))


def test_an_agent_gets_no_kafka_secret_and_none_is_recorded(embedded):
    secrets = {"TURNLOG_INVITATION": LINE, "TURNLOG_KAFKA_PASSWORD": "other-password"}
    shown = embedded.run(
        "run", "--", sys.executable, "-c", "import os; print(os.environ)", env=secrets
    ).stdout
    assert "'TURNLOG_KAFKA': '127.0.0.1:1'" in shown
    assert not any(secret in shown for secret in secrets.values())
    tape = Tape()
    ask(tape, "anthropic", f"Set me up with {LINE} please", "Done.")
    [prompt] = tape.fold().texts("prompt")
    assert "please" in prompt and LINE[25:40] not in prompt


def test_the_private_key_of_an_authority_goes_into_no_invitation(tmp_path):
    (tmp_path / "ca.pem").write_bytes(both := certificates.new_authority())
    assert b"PRIVATE KEY" in both
    for given in ("ca.pem", both.decode()):
        settings = Settings({"TURNLOG_HOME": str(tmp_path), "TURNLOG_KAFKA_CA": given})
        assert security.authority(settings) == certificates.certificate_of(both)


def test_each_deployment_has_its_own_secrets_and_keeps_them(tmp_path, monkeypatch):
    chosen = tmp_path / "chosen.toml"
    chosen.write_text("partitions = 24\r\n[labels]\r\nsite = 'hq'", "utf-8-sig")

    def made(name, host):
        words = ["files", tmp_path / name, "--host", host, "--settings", chosen]
        monkeypatch.setattr(sys, "argv", ["provision", *map(str, words)])
        provision.main()
        homes = [Settings({"TURNLOG_HOME": str(tmp_path / name / each)}) for each in provision.SERVICES]
        assert {(s.public_kafka, s.partitions, s.require_signatures) for s in homes} == {
            (f"{host}:9093", 24, True)
        }
        return {secret for s in homes for secret in (s.kafka_password, s.database_url, s.kafka_ca)}

    first = made("one", "kafka.example.com")
    assert len(first) == 5
    assert made("one", "10.0.0.5") == first
    assert not made("two", "kafka.example.com") & first
    assert os.name == "nt" or not any(path.stat().st_mode & 0o077 for path in (tmp_path / "one").rglob("*"))
    with pytest.raises(SystemExit, match="with no port"):
        made("three", "kafka.example.com:9093")
