"""Settings for every process of the tests: short benchmarks and training, and no failed card or page goes unseen."""

import logging
import re

from bertsmith.compression import benchmark, budget
from bertsmith.compression.prune import latency
from bertsmith.finetuning.few_labels import inputs

benchmark.LEAST_SECONDS, benchmark.LEAST_ROUNDS, benchmark.SAMPLE_TOKENS = 1e-9, 1, 400
budget.MOST_DEFAULT_STEPS = 8
inputs.MOST_ROWS = 0  # nearly every table here would have few labels, and be trained on six times


def _session_of_known_seconds(spec, sizes, build=latency._session):
    """A head, or 16 neurons, takes a second."""
    session = build(spec, sizes)
    session.seconds = 1 + sum(sizes[0::2]) + sum(sizes[1::2]) / 16
    return session


def _known_seconds(sessions, texts):
    benchmark.pass_seconds(sessions, texts)  # the graphs must still run
    return [session.seconds for session in sessions]


# A tiny sublayer's measured time is noise, by which every run would prune other units.
latency._session, latency.pass_seconds = _session_of_known_seconds, _known_seconds


def _fail_on_lost_documents(*arguments, **keywords):
    """Make a log record, but raise where a run would only warn that its card or page failed."""
    record = logging.LogRecord(*arguments, **keywords)
    if re.match(r"(README\.md|report\.html) could not be written", str(record.msg)):
        raise AssertionError(record.msg)
    return record


logging.setLogRecordFactory(_fail_on_lost_documents)
