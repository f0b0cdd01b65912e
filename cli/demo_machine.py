"""A made-up laptop. What happens on it becomes raw records through the real capture, on its own clock."""

import json
import random
import uuid
from datetime import UTC, datetime
from typing import Any

from ..proxy_edge.capture import Capture
from ..proxy_edge.observed import Observed
from ..proxy_edge.plain import Reader
from ..proxy_edge.redact import Redactor
from ..topics import VERSION, codec
from ..topics.records import Captured, LaunchRecord, Provenance, Signal, Transcript

Json = dict[str, Any]


class Machine:
    def __init__(self, user: str, host: str, rng: random.Random) -> None:
        self.user, self.host, self.rng = user, host, rng
        self.messages: list[bytes] = []
        self.now = 0.0
        self._redactor = Redactor()

    def new_id(self) -> str:
        return str(uuid.UUID(int=self.rng.getrandbits(128), version=4))

    @property
    def moment(self) -> datetime:
        return datetime.fromtimestamp(round(self.now, 3), UTC)

    def sit_down(self, at: float, repository: str, branch: str, **labels: str) -> None:
        self.now, launch = at, self.new_id()
        self._began = self.moment
        self.place = Provenance(
            launch_id=launch,
            host=self.host,
            directory=f"/src/{repository}",
            git_root=f"/src/{repository}",
            git_remote=f"https://git.example.com/example/{repository}.git",
            git_branch=branch,
            labels=labels,
        )
        self._capture, self._reader = Capture(self.user, launch, self._redactor), Reader(launch)

    def launch(self, program: str, ended: bool = False, gaps: int = 0) -> None:
        record = LaunchRecord(
            provenance=self.place,
            started_at=self._began,
            program=program,
            turnlog_version=VERSION,
            ended_at=self.moment if ended else None,
            exit_status=0 if ended else None,
            gaps=gaps,
        )
        self.messages += self._capture.launch(record)

    def exchange(
        self, url: str, asked: Json, request: Json, answered: Json, events: list[Json], status: int = 200
    ) -> None:
        first = self.now + self.rng.uniform(0.5, 2)
        ended = first + self.rng.uniform(1, 9)
        stream = "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events)
        seen = Observed(
            method="POST",
            url=url,
            request_headers=[("content-type", "application/json"), *asked.items()],
            started=self.now,
            request=[json.dumps(request).encode()],
            status=status,
            response_headers=[(name, str(value)) for name, value in answered.items()],
            response=[(first, (stream if status == 200 else json.dumps(events[0])).encode())],
            ended=ended,
        )
        self.messages += self._capture.plain(self._reader.read(seen), self.place)
        self.now = ended + self.rng.uniform(0.2, 4)

    def hook(self, session: str, client: Any, name: str, **payload: Any) -> None:
        self.now += 0.1
        signal = Signal(
            provenance=self.place, started_at=self.moment, source="hook", client=client, name=name
        )
        self._file(session, signal, json.dumps(payload))

    def transcript(self, session: str, lines: list[Json]) -> None:
        record = Transcript(
            provenance=self.place, started_at=self.moment, client="claude-code", file=f"{session}.jsonl"
        )
        self._file(session, record, "".join(json.dumps(line) + "\n" for line in lines))

    def _file(self, session: str, record: Captured, body: str) -> None:
        head = codec.Head(
            user=self.user, stream=self.new_id(), seq=0, session=session, kind=record.kind, at=self.moment
        )
        self.messages += codec.encode(head, record, body.encode())
