"""`turnlog partitions`."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ..topics.errors import UserError
from ..topics.settings import Settings
from . import output
from .health import ask_broker

if TYPE_CHECKING:
    from ..topics.kafka import Inspector

MOST = 1000  # Kafka can never remove one, so a slip of the finger would stay


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("count", nargs="?", type=int, metavar="COUNT", help="how many there should be")


def run(settings: Settings, args: Namespace) -> None:
    from aiokafka.admin import NewPartitions

    from ..topics.kafka import topic_name

    name = topic_name(settings, "raw")

    async def grow(broker: "Inspector") -> int:
        if not (count := len(await broker.spans("raw"))):
            raise UserError(f"the topic {name} does not exist (`turnlog worker` creates it)")
        if args.count in (None, count):
            return count
        if not count < args.count <= MOST:
            raise UserError(f"{name} has {count} partitions: name a higher number, of at most {MOST}")
        await broker.admin.create_partitions({name: NewPartitions(args.count)})
        return args.count

    if not settings.kafka:
        raise UserError("this command needs TURNLOG_KAFKA")
    output.lines([f"{name} has {output.plural(ask_broker(settings, grow), 'partition')}."])
