"""A sample of the random graphs, and checks that the harness detects wrong results and aborts."""

import os

from hal_cpu import compiler
from tests.random_graphs.comparison import find_mismatch
from tests.random_graphs.runner import iterate_failures


def test_random_graphs_match_the_unoptimized_engine_and_reference():
    assert list(iterate_failures(range(200))) == []


def test_wrong_results_of_unrestricted_optimizers_are_detected(monkeypatch):
    monkeypatch.setattr(compiler, "get_disabled_optimizers", lambda graph: "")
    monkeypatch.setattr(compiler, "isolate_unfusible_groups", lambda graph: None)
    mismatches = filter(None, map(find_mismatch, range(200)))
    assert any(each.startswith("default differs") for each in mismatches)


def abort_on_seed_1(seed):
    if seed == 1:
        os._exit(134)
    return "wrong" if seed == 2 else None


def test_the_runner_reports_an_abort_and_continues():
    (abort, mismatch) = iterate_failures(range(4), abort_on_seed_1)
    assert abort[0] == 1 and "aborted" in abort[1]
    assert mismatch == (2, "wrong")
