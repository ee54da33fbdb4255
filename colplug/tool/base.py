"""What the tools share: checking a model's arguments, and telling it what to correct."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from colplug import limits
from colplug.collection import Collection
from colplug.errors import ColplugError
from colplug.images.stored import StoredImage
from colplug.passages import Passage
from colplug.tool.budget import keep_start
from colplug.tool.images import Attachment, ImageState, attach

LEAST_CHARACTERS = 500
_FAULTS_NAMED = 5
_LONGEST_CAUSE = 600


class ToolInputError(ColplugError, ValueError):
    """A model's arguments are wrong. The message is written for the model."""


class Arguments(BaseModel):
    # A tool's arguments. No subclass has a docstring, which pydantic would send to the model. None
    # has a field that is an open object either, since providers' strict schemas cannot express one.

    model_config = ConfigDict(extra="forbid", validate_default=True, coerce_numbers_to_str=True)

    blank_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """What else a model sends for an argument when it means to leave it out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, given: Any) -> Any:
        """Models fill the arguments that they do not need with nulls, empty strings and zeros."""
        if not isinstance(given, Mapping):
            return given
        return {name: value for name, value in given.items() if not cls._is_blank(name, value)}

    @classmethod
    def _is_blank(cls, name: str, value: Any) -> bool:
        if value is None or value in cls.blank_values.get(name, ()):
            return True
        field = cls.model_fields.get(name)
        is_required = field is not None and field.is_required()
        return isinstance(value, str) and not value.strip() and not is_required


class ShownPassage(BaseModel):
    """What the answers of `search` and `read` share for each passage."""

    image: ImageState | None = Field(None, exclude_if=lambda state: state is None)
    """Present if the passage is a page or a picture."""


class Answer(BaseModel):
    """What a tool returns. As a string it is the JSON that the model reads."""

    _attachments: list[Attachment] = PrivateAttr(default_factory=list)

    @property
    def attachments(self) -> list[Attachment]:
        """The images that the model is to see beside the JSON."""
        return self._attachments

    def blocks[Block](
        self, of_text: Callable[[str], Block], of_image: Callable[[StoredImage], Block]
    ) -> list[Block]:
        """The JSON, and then each image under its caption, as a framework's blocks of content."""
        blocks = [of_text(str(self))]
        for passage_id, image in self.attachments:
            blocks += [of_text(f"The image of {passage_id}:"), of_image(image)]
        return blocks

    def __str__(self) -> str:
        return self.model_dump_json(exclude_none=True)


class Tool[AnswerType: Answer](ABC):
    """Answers a model's calls from a collection, each in at most `max_characters` of JSON.

    A framework needs `name`, `description`, the schema of `arguments`, and `run`.
    """

    arguments: type[Arguments]
    answer_type: type[AnswerType]

    def __init__(
        self,
        collection: Collection,
        name: str,
        description: str,
        max_characters: int,
        max_image_bytes: int = 0,
    ) -> None:
        self.max_image_bytes = max_image_bytes and limits.check_count(
            max_image_bytes, "max_image_bytes"
        )
        if limits.check_count(max_characters, "max_characters") < LEAST_CHARACTERS:
            raise ValueError(
                f"max_characters must be at least {LEAST_CHARACTERS}, not {max_characters}."
            )
        self.collection = collection
        self.name = name
        self.description = description
        self.max_characters = max_characters

    def run(self, arguments: Mapping[str, Any]) -> AnswerType:
        """Raises `ToolInputError` for arguments that the model should correct."""
        try:
            checked = self.arguments.model_validate(arguments)
        except ValidationError as error:
            faults = map(_describe_fault, error.errors()[:_FAULTS_NAMED])
            raise self._refusal("; ".join(faults)) from None
        return self._answer(checked)

    @abstractmethod
    def _answer(self, arguments: Any) -> AnswerType:
        """The answer to checked arguments."""

    def _attach_images(
        self, answer: Answer, shown: Sequence[ShownPassage], passages: Sequence[Passage]
    ) -> None:
        """Give the answer as many of its passages' images as fit, and mark which those are."""
        answer.attachments.extend(attach(self.collection, passages, self.max_image_bytes))
        attached = {attachment.id for attachment in answer.attachments}
        for entry, passage in zip(shown, passages, strict=True):
            if passage.id in attached:
                entry.image = "attached"

    def _refusal(self, cause: str) -> ToolInputError:
        """The error that tells the model what is wrong, and which arguments there are."""
        start = "Invalid arguments. "
        end = f". The arguments are {', '.join(self.arguments.model_fields)}. Try again."
        room = min(_LONGEST_CAUSE, self.max_characters - len(start) - len(end))
        printable = cause.rstrip(".").encode(errors="replace").decode()
        return ToolInputError(start + keep_start(printable, room) + end)


def _describe_fault(fault: Mapping[str, Any]) -> str:
    if fault["type"] == "extra_forbidden":
        problem = "there is no such argument"
    else:
        problem = fault["msg"].removeprefix("Value error, ").rstrip(".")
    argument = ".".join(map(str, fault["loc"]))
    return f"{argument}: {problem}" if argument else problem
