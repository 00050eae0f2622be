"""The settings of `LocalSGD` that its exchange and each of its ranks go by."""

from dataclasses import dataclass

from course_lib.compression.compressor import Compressor, check_compressor
from course_lib.local_sgd.fragments import Fragments, check_keep_local, check_timing, count_of
from course_lib.local_sgd.global_weights import Outer
from course_lib.local_sgd.schedule import Schedule, check_count, check_schedule


@dataclass(frozen=True)
class Settings:
    """Each field is one of `LocalSGD`'s arguments, and its docstring explains them."""

    schedule: Schedule
    average_state: tuple[str, ...]
    outer: Outer | None
    start_step: int
    compress: Compressor | None
    fragments: Fragments
    delay: int
    keep_local: float
    ranks_per_node: int | None

    @property
    def streams(self) -> bool:
        """Whether the weights travel by themselves, and not in the message that ends a round."""
        given = self.compress, self.fragments, self.delay, self.keep_local, self.ranks_per_node
        return given != (None, 1, 0, 0, None)

    def check(self) -> None:
        check_schedule(self.schedule)
        check_count("start_step", self.start_step, 0)
        check_timing(self.schedule, count_of(self.fragments), self.delay)
        check_keep_local(self.keep_local)
        if self.compress is not None:
            check_compressor(self.compress)
