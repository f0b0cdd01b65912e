"""A small CXDB on loopback, and a link that misbehaves in front of it or of a real one."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx

ONE_USE = {"connection": "close"}  # or the real server takes 40 ms for a page
PYTHON_TYPES = {"string": str, "bool": bool, "int64": int, "u64": int, "timestamp_ms": int, "map": dict}


class Server(contextlib.AbstractContextManager):
    """`answer` gives a status and a document, or None to hang up."""

    def __init__(self):
        answer = self.answer

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

            def handle(self):
                with contextlib.suppress(ConnectionError):  # its client was killed
                    super().handle()

            def serve(self):
                body = self.rfile.read(length := int(self.headers.get("content-length", 0)))
                reply = len(body) == length and answer(self.command, self.path, self.headers, body)
                if not reply:
                    self.close_connection = True
                    return
                content = b"" if reply[1] is None else json.dumps(reply[1]).encode()
                self.send_response_only(reply[0])
                self.send_header("content-length", str(len(content)))
                self.send_header("connection", "close" if self.close_connection else "keep-alive")
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST = do_PUT = serve

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()


class Problem(Exception):
    pass


class FakeCxdb(Server):
    """Like the real one, it ignores idempotency keys and takes any stored turn as a parent."""

    def __init__(self):
        self._lock = threading.Lock()
        self.wipe()
        super().__init__()

    def wipe(self):
        self.bundles, self.types, self.turns, self.heads, self.metadata = {}, {}, {}, {}, {}

    def answer(self, method, target, _headers, body):
        url = urlsplit(target)
        routes = {
            r"GET /v1/registry/types/(.+)/versions/(\d+)": self._type,
            r"PUT /v1/registry/bundles/(.+)": self._publish,
            r"POST /v1/contexts/create": self._create,
            r"POST /v1/contexts/(\d+)/append": self._append,
            r"GET /v1/contexts/(\d+)/turns": self._page,
            r"GET /v1/contexts/(\d+)/children": self._children,
            r"GET /v1/contexts/search": self._search,
        }
        try:
            for pattern, route in routes.items():
                if found := re.fullmatch(pattern, f"{method} {url.path}"):
                    with self._lock:
                        return route(
                            json.loads(body) if body else dict(parse_qsl(url.query)), *found.groups()
                        )
            raise Problem(404, "route")
        except Problem as problem:
            return problem.args[0], {"error": dict(zip(("code", "message"), problem.args, strict=True))}

    def _type(self, _, name, version):
        if (name, version) not in self.types:
            raise Problem(404, "type version")
        return 200, self.types[name, version]

    def _publish(self, bundle, name):
        if self.bundles.get(name) == bundle:
            return 204, None
        types = {(n, v): spec for n, each in bundle["types"].items() for v, spec in each["versions"].items()}
        differs = any(self.types.get(key, spec)["fields"] != spec["fields"] for key, spec in types.items())
        if differs or name in self.bundles:
            raise Problem(422, "differs from existing")
        self.bundles[name], self.types = bundle, self.types | types
        return 201, None

    def _create(self, _):
        self.heads[context := len(self.heads) + 1] = 0
        return 201, {"context_id": context, "head_turn_id": 0, "head_depth": 0}

    def _append(self, body, context):
        context, parent = int(context), body.get("parent_turn_id")
        known = self.types.get((body["type_id"], str(body["type_version"])))
        data = self._typed(body["data"], known) if known else {}
        if parent and parent not in self.turns:
            raise Problem(409, "parent turn")
        parent = parent or self._head(context)
        self.heads[context] = turn_id = len(self.turns) + 1
        depth = self.turns[parent]["depth"] + 1 if parent else 0
        self.turns[turn_id] = {"turn_id": turn_id, "parent_turn_id": parent, "depth": depth, "data": data}
        self.metadata.setdefault(context, data.get("context_metadata", {}))
        return 201, {"context_id": context, "turn_id": turn_id, "depth": depth}

    def _typed(self, data, spec):
        """As the typed view shows it, without the fields that the type lacks."""
        shown = {}
        for field in spec["fields"].values():
            if field["name"] in data:
                shown[field["name"]] = self._value(data[field["name"]], field)
            elif not field["optional"]:
                raise Problem(422, f"missing required field: {field['name']}")
        return shown

    def _value(self, value, field):
        if value is None:
            return None
        if "ref" in field:
            return self._typed(value, self.types[field["ref"], "1"])
        if inner := field.get("items"):
            return [self._value(each, {"type": inner} if inner == "string" else inner) for each in value]
        if type(value) is not PYTHON_TYPES[field["type"]]:
            raise Problem(422, f"expected {field['type']}")
        return value

    def _head(self, context):
        if context not in self.heads:
            raise Problem(404, "context")
        return self.heads[context]

    def _page(self, query, context):
        at, page = self._head(int(context)), []
        if before := int(query.get("before_turn_id", 0)):
            at = self.turns[before]["parent_turn_id"]
        while at and len(page) < int(query.get("limit", 64)):
            page.append(self.turns[at])
            at = page[-1]["parent_turn_id"]
        return 200, {"turns": page[::-1]}

    def _children(self, _, context):
        def is_child(metadata):
            return metadata.get("provenance", {}).get("parent_context_id") == int(context)

        return 200, {"children": [{"context_id": n} for n, each in self.metadata.items() if is_child(each)]}

    def _search(self, query):
        labels = set(re.findall(r'label = "([^"]*)"', query["q"]))
        found = [n for n, each in self.metadata.items() if labels <= set(each.get("labels", []))]
        return 200, {"contexts": [{"context_id": n, "title": self.metadata[n].get("title")} for n in found]}


class Link(Server):
    """Passes requests on. `fault(method, path, body)` may name what happens to one instead.

    That is a status to answer with, "lose request", "lose reply", "delay" until `release`, or "hang".
    """

    def __init__(self, upstream):
        self.fault, self.token = lambda *_: None, None
        self.requests, self.faults, self.delayed = [], 0, []
        self.thaw = threading.Event()
        self._client = httpx.Client(base_url=upstream, trust_env=False, timeout=60, headers=ONE_USE)
        super().__init__()

    def __exit__(self, *_):
        self.thaw.set()
        super().__exit__()
        self._client.close()

    @property
    def writes(self):
        return [request for request in self.requests if request[0] != "GET"]

    def release(self):
        while self.delayed:
            self._pass_on(*self.delayed.pop(0))

    def answer(self, method, target, headers, body):
        if self.token and headers.get("authorization") != f"Bearer {self.token}":
            return 401, {"error": {"code": 401, "message": f"bad {headers.get('authorization')}"}}
        self.requests.append(request := (method, target, body))
        fault = self.fault(*request)
        self.faults += bool(fault)
        if isinstance(fault, int):
            return fault, None
        if fault == "delay":
            self.delayed.append(request)
        elif fault == "hang":
            self.thaw.wait()
        reply = self._pass_on(*request) if fault in (None, "lose reply") else None
        return None if fault else reply

    def _pass_on(self, method, target, body):
        reply = self._client.request(method, target, content=body)
        return reply.status_code, reply.json() if reply.content else None


class Reader:
    """Reads as a person's tools would: by label, through the typed view."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=f"{url}/v1", trust_env=False, timeout=60, headers=ONE_USE)

    def get(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()

    def find(self, **labels):
        query = " AND ".join(f'label = "{name}:{value}"' for name, value in labels.items())
        return sorted(
            each["context_id"] for each in self.get("contexts/search", q=query, limit=9999)["contexts"]
        )

    def turns(self, context):
        return self.get(f"contexts/{context}/turns", limit=10**6, time_render="unix_ms")["turns"]

    def items(self, context):
        return [turn["data"] for turn in self.turns(context)]

    def children(self, context):
        return [child["context_id"] for child in self.get(f"contexts/{context}/children")["children"]]

    def histories(self, user):
        """Each thread's items. Two contexts for one thread are a failure."""
        found = [self.items(context) for context in self.find(user=user)]
        by_thread = {items[0]["context_metadata"]["custom"]["thread"]: items for items in found}
        assert len(by_thread) == len(found)
        return by_thread


def said(items):
    """The prompts, answers, calls and results in a history."""
    for item in items:
        if item["item_type"] == "user_input":
            yield "prompt", item["user_input"]["text"]
        elif item["item_type"] == "tool_result":
            yield "tool_result", item["tool_result"]["call_id"]
        elif item["item_type"] == "assistant_turn":
            yield from [("assistant", item["turn"]["text"])] * bool(item["turn"]["text"])
            yield from (("tool_call", call["id"]) for call in item["turn"]["tool_calls"])


def titles(items):
    return [item["system"]["title"] for item in items if item["item_type"] == "system"]


def assert_mirrors(reader, tables, user):
    """CXDB shows all that the tables say, once and in order, with each response's tokens once."""
    kinds = {"task": "prompt", "partial": "assistant"}
    threads = {t["id"]: [] for t in tables.threads if t["user_id"] == user and t["kind"] != "side"}
    wrote = set()
    for item in tables.items:
        kind = kinds.get(item["kind"], item["kind"])
        if item["thread_id"] in threads:
            wrote.add(item["model_call_id"])
            if kind in ("prompt", "assistant", "tool_call", "tool_result"):
                threads[item["thread_id"]].append((kind, item["call_id"] or item["text"]))
    histories = reader.histories(user)
    assert {thread: list(said(items)) for thread, items in histories.items()} == threads
    metrics = [
        item["turn"].get("metrics") for items in histories.values() for item in items if "turn" in item
    ]
    billed = [
        call["input_tokens"] + call["cache_read_tokens"] for call in tables.calls if call["id"] in wrote
    ]
    billed += [
        c["cache_write_5m_tokens"] + c["cache_write_1h_tokens"] for c in tables.calls if c["id"] in wrote
    ]
    assert sum(each["input_tokens"] for each in metrics if each) == sum(billed)
    return histories
