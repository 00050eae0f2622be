"""Count a rank's arithmetic, so that marks and scores need no clock."""

from typing import Any

from course_lib.memory import tensors_in
from course_lib.torch_internals import DispatchMode

# By name, the place of a product's first factor among its arguments. The second follows it.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "addmv": 1, "baddbmm": 1, "addbmm": 1}
_FACTORIZATIONS = ("linalg_", "cholesky", "triangular_solve", "geqrf", "ormqr")
_FACTORIZING = 20  # times n³, which is about what the slower ones, such as an SVD, take


class Arithmetic(DispatchMode):
    """Counts the operations of every torch call inside `with Arithmetic() as counted:`.

    Attributes:
        products: 2mnk for each product of an m × n matrix and an n × k one, and 20mn·min(m, n) for
            each factorization of an m × n matrix.
        rest: for any other call but a view, one for each element of its largest tensor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.products = self.rest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__.strip("_")
        if name in _PRODUCTS:
            first, second = args[_PRODUCTS[name] :][:2]
            self.products += 2 * first.numel() * (second.shape[-1] if second.ndim > 1 else 1)
        elif name.startswith(_FACTORIZATIONS) and not name.endswith(("norm", "errors")):
            self.products += _FACTORIZING * args[0].numel() * min(args[0].shape[-2:])
        elif name.startswith("foreach"):
            self.rest += sum(tensor.numel() for tensor in args[0])
        elif func.namespace == "aten" and not func.is_view:
            self.rest += max((tensor.numel() for tensor in tensors_in((args, result))), default=0)
        return result
