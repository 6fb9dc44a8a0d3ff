"""What `profile` returns. With --json, the command prints the same fields."""

from dataclasses import dataclass

from bertsmith.results import Shown

NO_EXCHANGE = "none"


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """With overlap, these can add up to more than the step."""

    forward_ms: float
    backward_ms: float
    encode_ms: float
    communicate_ms: float
    decode_ms: float
    optimizer_ms: float


@dataclass(frozen=True, kw_only=True)
class ExchangeTiming:
    name: str  # NO_EXCHANGE for the step without one
    overlap: bool
    step_ms: float
    predicted_step_ms: float
    bytes_per_step: int
    breakdown: Breakdown
    break_even_mbit: float | None  # predicted: below it this beats all-reduce; None for never, or not applicable


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The cost model's predictions for another cluster, at the same batch per process."""

    processes: int
    bandwidth_mbit: float
    step_ms: dict[str, float]  # by exchange


@dataclass(frozen=True, kw_only=True)
class ProfileResult(Shown):
    model: str
    processes: int
    device: str
    batch_size: int
    tokens_per_step: float
    parameters: int
    latency_ms: float | None  # None with one process, as is the bandwidth
    bandwidth_mbit: float | None
    exchanges: list[ExchangeTiming]
    recommended: str
    recommended_overlap: bool
    reason: str
    forecasts: list[Forecast]
