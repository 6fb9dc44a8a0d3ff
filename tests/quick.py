"""Settings for every process of the tests: short benchmarks and training, and no failed card or page goes unseen."""

import logging
import re

from bertsmith.compression import benchmark, budget
from bertsmith.finetuning.few_labels import inputs

benchmark.LEAST_SECONDS, benchmark.LEAST_ROUNDS, benchmark.SAMPLE_TOKENS = 1e-9, 1, 400
budget.MOST_DEFAULT_STEPS = 8
inputs.MOST_ROWS = 0  # nearly every table here would have few labels, and be trained on six times


def _fail_on_lost_documents(*arguments, **keywords):
    """Make a log record, but raise where a run would only warn that its card or page failed."""
    record = logging.LogRecord(*arguments, **keywords)
    if re.match(r"(README\.md|report\.html) could not be written", str(record.msg)):
        raise AssertionError(record.msg)
    return record


logging.setLogRecordFactory(_fail_on_lost_documents)
