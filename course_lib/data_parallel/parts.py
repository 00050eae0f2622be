"""From the settings of `DataParallelOptimizer` to the parts that both twins are built from."""

from course_lib.compression import Compressor
from course_lib.compression.exchange import CompressedMean
from course_lib.optimizers import Exchange, Mean, Replicated

__all__: list[str] = []


def parts_for(
    bucket_bytes: float | None, compress: Compressor | None
) -> tuple[Exchange, Replicated]:
    return Mean() if compress is None else CompressedMean(compress), Replicated(bucket_bytes)
