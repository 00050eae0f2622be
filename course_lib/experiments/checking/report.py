"""The outcome of a comparison, in words and as a notebook shows it."""

from dataclasses import dataclass
from html import escape
from typing import Literal

Verdict = Literal["identical", "within tolerance", "different"]


@dataclass(frozen=True, repr=False)
class Report:
    """What `compare` found. It is true unless the verdict is "different"."""

    tensors: int  # how many were compared; a plain number counts as one
    numbers: int  # their elements
    failures: int  # how many tensors or entries do not match
    largest_difference: float  # absolute, over all the finite numbers
    first_failure: str | None  # where, and how, the two sides first fail to match
    first_inexact: str | None  # where their bits first differ, within tolerance

    @property
    def verdict(self) -> Verdict:
        if self.first_failure:
            return "different"
        return "within tolerance" if self.first_inexact else "identical"

    def check(self, identical: bool = False) -> None:
        """Raise AssertionError unless the sides match: in every bit, if `identical` is set."""
        if self.first_failure:
            raise AssertionError(str(self))
        if identical and self.first_inexact:
            raise AssertionError(
                f"close, but not identical. First at {self.first_inexact} A difference this small "
                "is rounding, as when the two sides add the same numbers in different orders."
            )

    def __bool__(self) -> bool:
        return self.verdict != "different"

    def __repr__(self) -> str:
        return f"{self.verdict}: {self._details()}"

    def _repr_html_(self) -> str:
        sign = {"identical": "✓", "within tolerance": "≈", "different": "✗"}[self.verdict]
        return banner(f"{sign} {self.verdict.capitalize()}", self._details(), good=bool(self))

    def _details(self) -> str:
        if self.first_failure:
            more = f" {counted(self.failures - 1, 'more place')} too." if self.failures > 1 else ""
            return f"first at {self.first_failure}{more}"
        if self.first_inexact:
            return f"{self._size()}; the largest difference is {self.largest_difference:.1e}."
        return f"every bit of {self._size()}."

    def _size(self) -> str:
        return f"{counted(self.numbers, 'number')} in {counted(self.tensors, 'tensor')}"


@dataclass(frozen=True, repr=False)
class Match:
    """A passed `check_twins`. Its text is the same on every device, and so can be stored."""

    report: Report
    ordered: bool

    def __repr__(self) -> str:
        return f"{self._headline()}: {self._details()}"

    def _repr_html_(self) -> str:
        return banner(f"✓ {self._headline()}", self._details(), good=True)

    def _headline(self) -> str:
        return "Match, bit for bit on the CPU" if self.ordered else "Match within tolerance"

    def _details(self) -> str:
        size = f"{counted(self.report.numbers, 'number')} compared."
        if self.ordered:
            return f"{size} One different bit fails this check; only a GPU is allowed rounding."
        return f"{size} They may differ by rounding, and by no more."


def counted(number: int, noun: str) -> str:
    """Such as "1 rank", or "4,096 ranks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def banner(headline: str, details: str, good: bool | None) -> str:
    """A verdict as HTML: green if it is good, red if it is bad, and grey if it is neither."""
    colour = {True: "#009e73", False: "#d55e00", None: "#888888"}[good]
    return (
        f'<div style="border-left:5px solid {colour};background:{colour}22;padding:6px 12px">'
        f"<b>{escape(headline)}</b>: {escape(details)}</div>"
    )
