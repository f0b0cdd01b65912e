"""A JSON Schema for each topic. After a change to a model: python -m turnlog.topics.schemas docs/schemas"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, Union, get_args

from pydantic import BaseModel, Field, create_model
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from .codec import Head
from .records import KINDS
from .rows import AnyRow, Call, Changes, Tombstone


class DeadLetter(BaseModel):
    """The headers of a message on the topic `dead`. Its value is the message that failed, or empty."""

    cause: str
    record: str = Field(description="The id of the archived record, or empty if none could be filed")


class Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _changes(*models: type[BaseModel]) -> dict[str, Any]:
    rows = list[Annotated[Union[models], Field(discriminator="table")]]  # noqa: UP007  # pyright: ignore
    narrowed = create_model("Changes", __base__=Changes, __doc__=Changes.__doc__, rows=(rows, []))
    return narrowed.model_json_schema(mode="serialization", schema_generator=Untitled)


def _raw() -> dict[str, Any]:
    models = [(model, "validation") for model in KINDS.values()]
    references, records = models_json_schema(models, schema_generator=Untitled)  # pyright: ignore
    by_kind = {kind: references[model, "validation"] for kind, model in KINDS.items()}
    about = "The first line of a message. The record in its payload fits $defs/KIND."
    head = Head.model_json_schema(schema_generator=Untitled) | {"description": about}
    return head | {"$defs": records["$defs"] | by_kind}


def schemas() -> dict[str, dict[str, Any]]:
    made = {
        "raw": _raw(),
        "items": _changes(*(model for model in get_args(AnyRow) if model is not Call)),
        "usage": _changes(Call, Tombstone),
        "calls": _changes(Call, Tombstone),
        "dead": DeadLetter.model_json_schema(schema_generator=Untitled),
    }
    dialect = {"$schema": Untitled.schema_dialect}
    return {topic: dialect | schema | {"title": f"turnlog topic {topic}"} for topic, schema in made.items()}


if __name__ == "__main__":
    for topic, schema in schemas().items():
        Path(sys.argv[1], f"{topic}.json").write_text(json.dumps(schema, indent=1) + "\n", "utf-8")
