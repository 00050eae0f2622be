import platform

import pytest

from tests.support import ROOT
from tools import check_platform


def pretend(patch, python="3.13.1", system="Linux", machine="x86_64", macos="", glibc=""):
    patch.setattr(platform, "python_version", lambda: python)
    patch.setattr(platform, "system", lambda: system)
    patch.setattr(platform, "machine", lambda: machine)
    patch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), machine))
    patch.setattr(platform, "libc_ver", lambda: ("glibc" if glibc else "", glibc))


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"python": "3.15.0rc1"}, "no wheel on PyPI for Python 3.15"),
        ({"python": "3.9.6"}, "needs Python 3.11 or later"),
        ({"system": "Darwin", "macos": "15.1"}, "Intel Macs"),
        ({"system": "Darwin", "machine": "arm64", "macos": "13.7.1"}, "macOS 13.7.1"),
        ({"glibc": "2.17"}, "glibc 2.17"),
        ({"system": "Darwin", "machine": "arm64", "macos": "14.0"}, ""),
        ({"python": "3.14.2", "glibc": "2.28"}, ""),
        ({"python": "3.11.0", "system": "Windows", "machine": "AMD64"}, ""),
    ],
)
def test_a_machine_with_no_wheel_is_told_so(monkeypatch, capsys, machine, message):
    pretend(monkeypatch, **machine)
    assert check_platform.main([]) == bool(message)
    said = capsys.readouterr().err
    assert message in said and bool(said) == bool(message)


def test_another_index_may_still_be_tried(monkeypatch, capsys):
    pretend(monkeypatch, python="3.15.0")
    assert check_platform.main(["--other-index"]) == 0
    assert "no wheel on PyPI" in capsys.readouterr().err


def test_the_limits_are_those_of_the_pinned_torch():
    assert f"\ntorch=={check_platform.TORCH}\n" in (ROOT / "constraints.txt").read_text()
