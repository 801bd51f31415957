"""Regenerates the support tables: `python docs/support/generate.py [BACKEND ...]`."""

import sys
from pathlib import Path

from hal import conformance

BACKENDS = ("cpu", "gpu", "npu_sim")
OUTPUT_DIRECTORY = Path(__file__).parent
INTRODUCTION = """# What `{name}` runs

Generated from [the conformance kit](../conformance.md#the-support-table) by
`python docs/support/generate.py {name}`.

**yes**: the backend supports every case of that operator and type, directly or after a rewrite.
**some**: it declines some cases, and `hal explain` prints the reason. **no**: it declines every
case. Blank: the kit has no case. Operators that are always declined are omitted.

"""


def format_page(report: conformance.Report) -> str:
    """Return the page for a complete run of the kit, which may be `plan_only`."""
    return INTRODUCTION.format(name=report.subject.backend) + report.format_markdown()


if __name__ == "__main__":
    for backend in sys.argv[1:] or BACKENDS:
        text = format_page(conformance.check(backend, plan_only=True))
        (OUTPUT_DIRECTORY / f"{backend}.md").write_text(text, encoding="utf-8")
