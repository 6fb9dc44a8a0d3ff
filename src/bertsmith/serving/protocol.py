"""The bodies of requests, answers and errors. They are TEI's, and the OpenAPI document is made from them."""

from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from starlette.responses import Response

JSON = "application/json"
INPUTS = 'a text, a pair ["first", "second"], or a batch [["one text"], ["another"]]'

ErrorType = Literal["Empty", "Validation", "Tokenizer", "Backend", "Overloaded", "Unhealthy", "Unauthorized"]
Function = Literal["softmax", "sigmoid", "none"]
Row = Annotated[list[str], Field(min_length=1, max_length=2)]


class Failure(Enum):
    """Why a request gets no answer: its status, its `error_type`, and a description."""

    EMPTY = 400, "Empty", "An input is empty."
    NOT_JSON = 400, "Validation", "The body is not JSON."
    NO_KEY = 401, "Unauthorized", "The server has a key, and the request lacks it."
    WRONG_HOST = 403, "Unauthorized", "The server is on loopback, and the Host header names another machine."
    TOO_SLOW = 408, "Validation", "The body did not arrive in time."
    TOO_LARGE = 413, "Validation", "The body is too large."
    WRONG_TYPE = 415, "Validation", "The Content-Type is not application/json."
    INVALID = 422, "Validation", "A field is invalid, or the request has too many inputs or tokens."
    UNREADABLE = 422, "Tokenizer", "The model cannot read a text."
    MODEL_FAILED = 424, "Backend", "The model failed."
    WRONG_MODEL = 424, "Backend", "This route is for another kind of model. Use /predict."
    OVERLOADED = 429, "Overloaded", "The queue is full. Try again later."
    UNHEALTHY = 503, "Unhealthy", "The model fails on any text."

    def __init__(self, status: int, error_type: ErrorType, description: str) -> None:
        self.status, self.error_type, self.description = status, error_type, description


HEADERS = {Failure.NO_KEY: {"WWW-Authenticate": "Bearer"}, Failure.OVERLOADED: {"Retry-After": "1"}}


@dataclass
class ErrorResponse:
    error: str
    error_type: ErrorType


class RequestError(Exception):
    """Ends one request with an error."""

    def __init__(self, failure: Failure, message: str | None = None) -> None:
        super().__init__(message or failure.description)
        self.failure = failure

    def response(self) -> Response:
        body = to_json({"error": str(self), "error_type": self.failure.error_type})
        return Response(body, self.failure.status, HEADERS.get(self.failure), JSON)


class Parameters(BaseModel):
    """The settings of the Hugging Face Inference API."""

    model_config = ConfigDict(strict=True, extra="forbid")

    top_k: int | None = Field(default=None, ge=1, description="Only so many labels.")
    function_to_apply: Function | None = Field(
        default=None, description="What turns logits into scores. Default: the task's."
    )
    aggregation_strategy: Literal["simple", "first"] = Field(default="first", description="Both give whole entities.")
    ignore_labels: Annotated[list[str], Field(fail_fast=True)] | None = Field(
        default=None, description="Entity types to leave out."
    )


class PredictRequest(BaseModel):
    model_config = ConfigDict(strict=True, json_schema_extra={"examples": [{"inputs": "I was charged twice"}]})

    inputs: str | Row | Annotated[list[Row], Field(fail_fast=True)] = Field(description=f"Either {INPUTS}.")
    raw_scores: bool = Field(default=False, description="Give logits in place of probabilities.")
    truncate: bool | None = Field(default=None, description="With false, a text that the model would cut is refused.")
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = Field(
        default=None, description="A text that the model would cut on the other side is refused."
    )
    parameters: Parameters | None = Field(
        default=None,
        description="With this field, the answer has the shape that huggingface_hub's InferenceClient reads.",
    )

    @classmethod
    def parse(cls, body: bytearray, max_rows: int) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            if first["type"] == "json_invalid":
                raise RequestError(Failure.NOT_JSON, f"{first['msg']}.") from None
            if first["loc"][:1] in ((), ("inputs",)):
                raise RequestError(Failure.INVALID, f'Send {{"inputs": ...}} with {INPUTS}.') from None
            raise RequestError(Failure.INVALID, f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
        if len(request.rows) > max_rows:
            raise RequestError(
                Failure.INVALID, f"batch size {len(request.rows)} > maximum allowed batch size {max_rows}"
            )
        if not request.rows or not all(map(any, request.rows)):
            raise RequestError(Failure.EMPTY, "`inputs` cannot be empty")
        return request

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and not (self.inputs and isinstance(self.inputs[0], str))

    @property
    def rows(self) -> list[list[str]]:
        """Each row's one or two texts."""
        if isinstance(self.inputs, str):
            return [[self.inputs]]
        return self.inputs if self.is_batch else [self.inputs]  # type: ignore[return-value, list-item]


@dataclass
class EntityGroup:
    """An entity, as the Hugging Face Inference API names its fields."""

    entity_group: str
    score: float
    word: str
    start: int
    end: int


@dataclass
class Labels:
    id2label: dict[str, str]
    label2id: dict[str, int]


@dataclass(kw_only=True)
class Info:
    """The model and the server's limits. The fields from `task` on are not TEI's."""

    model_id: str
    model_dtype: str
    model_type: dict[Literal["classifier"], Labels]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_client_batch_size: int
    auto_truncate: bool
    tokenization_workers: int
    version: str
    task: str
    scores: Function  # what turns the logits into scores
    texts_per_input: list[int]  # 1, 2 for a pair, or both
    payload_limit: int
    max_request_tokens: int  # in all of its inputs
