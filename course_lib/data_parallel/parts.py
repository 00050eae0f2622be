"""From the settings of `DataParallelOptimizer` to the parts that both twins are built from."""

from typing import Any

from course_lib.compression import Compressor
from course_lib.compression.exchange import CompressedMean
from course_lib.optimizers import Mean, Replicated
from course_lib.optimizers.engine.parts import Parts
from course_lib.optimizers.layouts.layout import FewBuckets


def parts_for(
    optimizer_class: Any, bucket_bytes: float | None, compress: Compressor | None, **keywords: Any
) -> Parts:
    if compress is None:
        return Parts(optimizer_class, Mean(), Replicated(bucket_bytes), keywords)
    return Parts(optimizer_class, CompressedMean(compress), FewBuckets(bucket_bytes), keywords)
