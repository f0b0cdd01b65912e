"""Folds one session's raw records, in order, into rows. No I/O and no clock: a refold gives the same rows."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from ..topics import codec
from ..topics.errors import BadRecord
from ..topics.jsontext import as_object, loads
from ..topics.records import KINDS, Exchange, LaunchRecord, Signal, Transcript
from ..topics.rows import Anchor, AnyRow, Drift, Fault, Launch, table_of
from .bill import Bill
from .conversation import Find
from .desk import Desk
from .identity import client_of
from .ids import row_id
from .overview import Overview
from .preambles import Shelf
from .repositories import workplace_of
from .signal_fold import read_signal
from .threads import Threads
from .traffic import OUTSIDE, Traffic
from .transcripts import Transcripts

MAX_DRIFT_KINDS = 200


@dataclass
class Outcome:
    rows: dict[tuple[str, str], AnyRow] = field(default_factory=dict)  # the last state of each
    anchors: list[Anchor] = field(default_factory=list)


class SessionFold:
    def __init__(self, user: str, session: str) -> None:
        self._user, self._id = user, session
        self._outcome = Outcome()
        self._drift: Counter[str] = Counter()
        overview = Overview(user, session, self._emit, self._note_drift)
        refused = overview.facets.refused
        threads = Threads(user, session, self._emit, partial(refused.update, ["conversation"]))
        bill, shelf = Bill(self._emit, partial(refused.update, ["usage"])), Shelf(user, self._emit)
        self._desk = Desk(user, session, threads, bill, overview, shelf, self._emit, self._note_drift)
        self._traffic, self._transcripts = Traffic(self._desk, self._fault), Transcripts(self._desk)

    @property
    def size(self) -> int:
        """Roughly the bytes that it holds: each body and its parsed form, and the trees."""
        trees = 1400 * self._desk.threads.item_count + 300 * self._transcripts.line_count
        return self._traffic.size + trees + 100_000

    def pack(self) -> None:
        self._outcome = Outcome()
        self._traffic.pack()

    def fold(self, head: codec.Head, payload: bytes, find: Find) -> Outcome:
        """Raises only what `find` raises. Any other failure is the same at each refold, and is reported."""
        outcome = self._outcome = Outcome()
        try:
            if head.kind not in KINDS:
                self._note_drift(f"record {head.kind}")
                return outcome
            record, response, patch = codec.decode(head, payload)
            if isinstance(record, LaunchRecord):
                self._emit(_launch(head, record))
            elif isinstance(record, Exchange):
                self._traffic.read(head, record, response, patch, find)
            elif isinstance(record, Transcript):
                self._transcripts.read(head, record, response, find)
            elif isinstance(record, Signal):
                read_signal(self._desk, head, record, as_object(loads(response)))
            self._desk.overview.publish()
        except OUTSIDE:
            raise
        except Exception as error:
            self._fault(head, "the record", error)
        return outcome

    def _emit(self, row: AnyRow | Anchor) -> None:
        if isinstance(row, Anchor):
            self._outcome.anchors.append(row)
        else:
            self._outcome.rows[table_of(row), row.id] = row

    def _fault(self, head: codec.Head, what: str, error: Exception) -> None:
        kind = "" if isinstance(error, BadRecord) else f"{type(error).__name__}: "
        cause = f"{what} cannot be read: {kind}{error}"[:300].replace("\0", "")
        fault_id = row_id(self._user, head.record_id)
        self._emit(
            Fault(user_id=self._user, id=fault_id, session_id=self._id, record_id=head.record_id, cause=cause)
        )

    def _note_drift(self, what: str) -> None:
        what = what[:100] if what[:100] in self._drift or len(self._drift) < MAX_DRIFT_KINDS else "other"
        self._drift[what] += 1
        drift_id = row_id(self._user, self._id, "drift", what)
        self._emit(
            Drift(user_id=self._user, id=drift_id, session_id=self._id, what=what, count=self._drift[what])
        )


def _launch(head: codec.Head, record: LaunchRecord) -> Launch:
    client, version = client_of(record.user_agent)
    return Launch(
        user_id=head.user,
        id=record.provenance.launch_id,
        **vars(workplace_of(record.provenance)) | {"client": client, "client_version": version},
        **record.model_dump(exclude={"provenance", "user_agent"}),
    )
