"""Runs seeded random graphs on the default plan, the unoptimized engine and `reference`."""

import argparse
import sys

import onnx

from tests.random_graphs.generator import generate_graph
from tests.random_graphs.runner import iterate_failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.random_graphs", description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of graphs")
    parser.add_argument("--print-graphs", action="store_true", help="print each failing graph")
    arguments = parser.parse_args()
    failure_count = 0
    seeds = range(arguments.start, arguments.start + arguments.count)
    for seed, description in iterate_failures(seeds):
        failure_count += 1
        print(f"seed {seed}: {description}", flush=True)
        if arguments.print_graphs:
            print(onnx.printer.to_text(generate_graph(seed).build_model()), flush=True)
    print(f"{failure_count} of {len(seeds)} graphs failed")
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
