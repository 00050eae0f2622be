"""Programs may import these names from here. They are defined in `collectives/flat.py`."""

from course_lib.collectives.flat import flatten, shard_of, unflatten

__all__ = ["flatten", "shard_of", "unflatten"]
