"""The bodies of requests, answers and errors. They are TEI's, and the OpenAPI document is made from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json
from starlette.responses import Response

JSON = "application/json"
INPUTS = 'a text, a pair ["first", "second"], or a batch [["one text"], ["another"]]'

ErrorType = Literal["Empty", "Validation", "Tokenizer", "Backend", "Overloaded", "Unhealthy", "Unauthorized"]
Function = Literal["softmax", "sigmoid", "none"]
Row = Annotated[list[str], Field(min_length=1, max_length=2)]
Texts = Annotated[list[str], Field(fail_fast=True)]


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
    WRONG_MODEL = 424, "Backend", "This route is for another kind of model."
    OVERLOADED = 429, "Overloaded", "The queue is full. Try again later."
    UNHEALTHY = 503, "Unhealthy", "The model fails on any text."

    def __init__(self, status: int, error_type: ErrorType, description: str) -> None:
        self.status, self.error_type, self.description = status, error_type, description


HEADERS = {Failure.NO_KEY: {"WWW-Authenticate": "Bearer"}, Failure.OVERLOADED: {"Retry-After": "1"}}


@dataclass
class OpenAIError:
    message: str
    type: ErrorType


@dataclass
class ErrorResponse:
    error: str | OpenAIError  # the second only from /v1/embeddings, whose clients look there for the message
    error_type: ErrorType


class RequestError(Exception):
    """Ends one request with an error."""

    def __init__(self, failure: Failure, message: str | None = None) -> None:
        super().__init__(message or failure.description)
        self.failure = failure

    def response(self, *, for_openai: bool = False) -> Response:
        kind = self.failure.error_type
        body = to_json(ErrorResponse(OpenAIError(str(self), kind) if for_openai else str(self), kind))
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


class Body(BaseModel):
    """A request's body."""

    inputs_field: ClassVar[tuple[str, str]]  # the field that has the rows, and what it takes

    @classmethod
    def parse(cls, body: bytearray, max_rows: int) -> Self:
        name, expected = cls.inputs_field
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            if first["type"] == "json_invalid":
                raise RequestError(Failure.NOT_JSON, f"{first['msg']}.") from None
            if first["loc"][:1] in ((), (name,)):
                raise RequestError(Failure.INVALID, f'Send {{"{name}": ...}} with {expected}.') from None
            raise RequestError(Failure.INVALID, f"{'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
        if len(request.rows) > max_rows:
            raise RequestError(
                Failure.INVALID, f"batch size {len(request.rows)} > maximum allowed batch size {max_rows}"
            )
        if not request.rows or not all(map(any, request.rows)):
            raise RequestError(Failure.EMPTY, f"`{name}` cannot be empty")
        return request

    @property
    def rows(self) -> Sequence[Sequence[str]]:
        raise NotImplementedError


Truncate = Annotated[bool | None, Field(description="With false, a text that the model would cut is refused.")]
TruncationDirection = Annotated[
    Literal["Left", "Right", "left", "right"] | None,
    Field(description="A text that the model would cut on the other side is refused."),
]
Dimensions = Annotated[int | None, Field(ge=1, description="Keep only the first so many numbers of each vector.")]


class PredictRequest(Body):
    model_config = ConfigDict(strict=True, json_schema_extra={"examples": [{"inputs": "I was charged twice"}]})
    inputs_field = "inputs", INPUTS

    inputs: str | Row | Annotated[list[Row], Field(fail_fast=True)] = Field(description=f"Either {INPUTS}.")
    raw_scores: bool = Field(default=False, description="Give logits in place of probabilities.")
    truncate: Truncate = None
    truncation_direction: TruncationDirection = None
    parameters: Parameters | None = Field(
        default=None,
        description="With this field, the answer has the shape that huggingface_hub's InferenceClient reads.",
    )

    @property
    def is_batch(self) -> bool:
        return isinstance(self.inputs, list) and not (self.inputs and isinstance(self.inputs[0], str))

    @property
    def rows(self) -> list[list[str]]:
        """Each row's one or two texts."""
        if isinstance(self.inputs, str):
            return [[self.inputs]]
        return self.inputs if self.is_batch else [self.inputs]  # type: ignore[return-value, list-item]


class EmbedRequest(Body):
    model_config = ConfigDict(strict=True, json_schema_extra={"examples": [{"inputs": "I was charged twice"}]})
    inputs_field = "inputs", "a text or a list of texts"

    inputs: str | Texts = Field(description="A text, or a list of texts.")
    normalize: bool = Field(default=True, description="Scale each vector to length 1. With false, it is the model's.")
    dimensions: Dimensions = None
    prompt_name: str | None = Field(default=None, description="One of the model's prompts. Default: its default one.")
    truncate: Truncate = None
    truncation_direction: TruncationDirection = None

    @property
    def rows(self) -> list[str]:
        return [self.inputs] if isinstance(self.inputs, str) else self.inputs


class OpenAIRequest(Body):
    model_config = ConfigDict(strict=True, json_schema_extra={"examples": [{"input": "I was charged twice"}]})
    inputs_field = "input", "a text or a list of texts. Token ids are another tokenizer's, so they cannot be read"

    input: str | Texts = Field(description="A text, or a list of texts.")
    model: str | None = Field(default=None, description="Ignored: the server has one model.")
    encoding_format: Literal["float", "base64"] | None = Field(
        default=None, description="With base64, a vector is its little-endian float32 numbers."
    )
    dimensions: Dimensions = None

    @property
    def rows(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input


class RerankRequest(Body):
    model_config = ConfigDict(
        strict=True, json_schema_extra={"examples": [{"query": "refund", "texts": ["Get your money back", "Log in"]}]}
    )
    inputs_field = "texts", "a list of texts, and a `query`"

    query: str
    texts: Texts
    raw_scores: bool = Field(default=False, description="Give logits in place of their sigmoids.")
    return_text: bool = Field(default=False, description="Give each text with its score.")
    truncate: Truncate = None
    truncation_direction: TruncationDirection = None

    @property
    def rows(self) -> list[list[str]]:
        return [[self.query, text] for text in self.texts]


@dataclass
class RankedText:
    index: int
    score: float
    text: str | None = None  # left out without `return_text`


@dataclass
class OpenAIEmbedding:
    embedding: list[float] | str
    index: int
    object: Literal["embedding"] = "embedding"


@dataclass
class Usage:
    prompt_tokens: int
    total_tokens: int


@dataclass
class OpenAIResponse:
    data: list[OpenAIEmbedding]
    model: str
    usage: Usage
    object: Literal["list"] = "list"


@dataclass
class AbstainingScore:
    """A label of a model that has a threshold. `abstain` is about the input, and the same for all its labels."""

    label: str
    score: float
    abstain: bool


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


@dataclass
class EmbeddingModel:
    """An embedder. Only `pooling` is TEI's."""

    pooling: str
    dimensions: int
    prompt_names: list[str]


ModelKind = Literal["classifier", "reranker", "embedding"]


@dataclass(kw_only=True)
class Info:
    """The model and the server's limits. The fields from `task` on are not TEI's."""

    model_id: str
    model_dtype: str
    model_type: dict[ModelKind, Labels | EmbeddingModel]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_client_batch_size: int
    auto_truncate: bool
    tokenization_workers: int
    version: str
    task: str
    scores: Function  # what turns the logits into scores
    label_threshold: float | None  # with several labels to a row, the score above which one is given
    texts_per_input: list[int]  # 1, 2 for a pair, or both
    payload_limit: int
    max_request_tokens: int  # in all of its inputs
