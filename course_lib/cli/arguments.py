"""Types for argparse."""

import argparse

from course_lib.collectives.cost import LINKS, Link

LINK_FORMS = f"Mb/s, or Mb/s and milliseconds as in 250,1; or one of {', '.join(LINKS)}"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def link(text: str) -> Link:
    if text in LINKS:
        return LINKS[text]
    rate, _, latency = text.partition(",")
    try:
        return Link(latency=float(latency or 0) / 1e3, bandwidth=float(rate) * 1e6 / 8)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a link. Give {LINK_FORMS}.") from None
