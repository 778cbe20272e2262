"""Run the benchmark suites, and rank the results by their margin to the target."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from scripts.benchmarks.harness import Context, Result

SUITES = (
    "transform",
    "embed",
    "quality",
    "detail",
    "schema",
    "roles",
    "text_files",
    "identity",
    "pipes",
    "defaults",
    "labels",
    "groups",
    "methods",
    "search",
    "streams",
    "alarms",
    "soak",
    "cluster",
    "formats",
    "tables",
    "scenes",
    "exports",
    "explore",
    "sweep",
)


def format_table_row(result: Result) -> str:
    bounds = (("≥", result.at_least), ("≤", result.at_most))
    target = " ".join(f"{operator} {bound:g}" for operator, bound in bounds if bound is not None)
    miss_marker = " **missed**" if result.margin < 1 else ""
    return f"| {result.case} | {result.value:.4g} {result.unit} | {target}{miss_marker} | {result.detail} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE[:PART]", help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--quick", action="store_true", help="smaller inputs: a few minutes in all")
    parser.add_argument("--data", type=Path, help="the directory of real data sets (see docs/benchmarks.md)")
    parser.add_argument("--scratch", type=Path, help="keep generated inputs here between runs")
    arguments = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        context = Context(arguments.scratch or Path(temporary_directory), arguments.data, arguments.quick)
        context.scratch_directory.mkdir(parents=True, exist_ok=True)
        for selector in arguments.suites or SUITES:
            suite, _, part_name = selector.partition(":")
            print(f"\n## {selector}\n\n| case | figure | target | detail |\n|---|---|---|---|", flush=True)
            for part in import_module(f"{__package__}.{suite}").PARTS:
                if part_name in ("", part.__name__.removeprefix("benchmark_")):
                    for result in part(context):
                        results.append(result)
                        print(format_table_row(result), flush=True)
    print("\n## Furthest from their targets\n")
    print("\n".join(map(format_table_row, sorted(results, key=lambda result: result.margin)[:15])))


if __name__ == "__main__":
    main()
