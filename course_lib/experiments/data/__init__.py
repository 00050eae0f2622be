"""What is trained: the data, the models, and workloads that pair them."""

from course_lib.experiments.data.digits import Digits, load_digits

__all__ = ["Digits", "load_digits"]
