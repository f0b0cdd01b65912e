"""Folds what hooks, the app-server and the importer announce."""

from datetime import timedelta

from ..topics import codec
from ..topics.jsontext import bounded
from ..topics.records import Signal
from ..topics.rows import Event
from . import app_server, hooks, signals
from .desk import Desk
from .facets import Observation, Witness
from .ids import row_id
from .repositories import workplace_of
from .wire.model import Json

TRANSLATORS: dict[str, signals.Translator] = {
    "hook": hooks.translate,
    "app_server": app_server.translate,
    "transcript": signals.of_file,
}


def read_signal(desk: Desk, head: codec.Head, signal: Signal, payload: Json) -> None:
    witness, place = Witness(signal.started_at, head.seq, signal.source), workplace_of(signal.provenance)
    observed, at = False, signal.started_at
    for number, said in enumerate(TRANSLATORS[signal.source](signal, payload, desk.drift)):
        if isinstance(said, Observation):
            desk.overview.facets.observe(witness, *said)
            observed = True
            continue
        event = Event(
            user_id=desk.user,
            id=row_id(desk.user, head.record_id, number),
            session_id=desk.session,
            thread_id=said.thread and desk.threads.id_of(said.thread),
            source=signal.source,
            type=said.type[:200],
            payload=bounded(said.payload),
            at=at,
        )
        desk.emit(event)
        at += timedelta(microseconds=1)  # so that time alone orders them, for every reader
    if observed and signal.source != "transcript":  # what becomes of a file is no sign of life
        desk.overview.works_at(witness, place.model_copy(update={"client": signal.client}))
        for name, value in (("terminal", signal.terminal), ("pid", signal.pid)):
            if value:
                desk.overview.facets.observe(witness, name, value)
        desk.overview.heard(signal.source, signal.provenance.launch_id, witness.at, witness.at)
