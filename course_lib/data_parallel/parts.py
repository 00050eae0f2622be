"""From the settings of `DataParallelOptimizer` to the parts that both twins are built from."""

from typing import Any

from course_lib.compression import Compressor
from course_lib.compression.exchange import CompressedMean
from course_lib.optimizers import Mean, Replicated
from course_lib.optimizers.engine.parts import Parts


def parts_for(
    optimizer_class: Any, bucket_bytes: float | None, compress: Compressor | None, **keywords: Any
) -> Parts:
    exchange = Mean() if compress is None else CompressedMean(compress)
    return Parts(optimizer_class, exchange, Replicated(bucket_bytes), keywords)
