"""The commands that act on this machine's capture."""

import os
from argparse import Namespace

from ..proxy_edge import courier, gaps
from ..proxy_edge.privacy import Privacy
from ..proxy_edge.spool import waiting
from ..topics.errors import UserError
from ..topics.settings import Settings


def pause(settings: Settings, _: Namespace) -> None:
    if Privacy(settings).pause():
        print("Capture is paused. A session that you use before `turnlog resume` stays usage-only for good.")
    else:
        print("Capture was already paused.")


def resume(settings: Settings, _: Namespace) -> None:
    if Privacy(settings).resume():
        print("Capture is on. Sessions that were used during the pause stay usage-only.")
    else:
        print("Capture was not paused.")


def flush(settings: Settings, args: Namespace) -> None:
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"  # looking for them reads every installed package
    if settings.kafka:
        from ..proxy_edge.shipper import Shipper

        gaps.report(settings)
        shipper = Shipper(settings)
        if shipper.drain(args.timeout, patient=True):
            return
        cause = shipper.trouble or f"Kafka at {settings.kafka} did not take them in {args.timeout} s"
    else:
        from .access import process_spool, update_cxdb

        process_spool(settings)
        update_cxdb(settings, args.timeout)
        cause = "they were captured for a team, and TURNLOG_KAFKA is not set"
    if depth := waiting(settings, "team"):
        if settings.kafka:
            courier.leave_behind(settings)
        raise UserError(
            f"{depth} {'message remains' if depth == 1 else 'messages remain'} in the spool: {cause}"
        )
