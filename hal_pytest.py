"""The options of `pytest --pyargs hal.conformance`.

pytest loads this module in every project of the environment, so it imports nothing.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hal", "nnhal's conformance kit (--pyargs hal.conformance)")
    group.addoption("--hal-backend", metavar="NAME", help="the backend to test")
    group.addoption(
        "--hal-case",
        dest="hal_cases",
        action="append",
        metavar="PATTERN",
        help="run only the matching cases",
    )
    group.addoption(
        "--hal-sample", metavar="N", help="run at most N cases of each operator in each group"
    )
    group.addoption(
        "--hal-known-failures", metavar="FILE", help='TOML lines of "PATTERN" = "reason"'
    )
    group.addoption("--hal-seed", metavar="N", help="seed of the generated cases")
    group.addoption("--hal-timeout", metavar="SECONDS", help="timeout of each case")
