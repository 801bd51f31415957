"""`hal.verify`: compares a placement with trusted backends, and finds the first incorrect node."""

from hal.tools.verify.report import Report
from hal.tools.verify.verifier import verify

__all__ = ["Report", "verify"]
