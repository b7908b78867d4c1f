"""Writes measured figures into docs/performance.md, between a section's two markers.

publish.py results FILE     the tables for a file from `multihead bench --json`, and their chart
publish.py scaling DRIVER   working memory, and the division of work among many threads
"""

import argparse
import re
import subprocess
from pathlib import Path

from chart import draw_chart
from multihead.bench.cases import workloads
from multihead.bench.report import render, table
from multihead.bench.results import Run

DOCS = Path(__file__).resolve().parent.parent / "docs"
SIMULATED_THREADS = 64
LONG_CALLS = {
    "forward, 65,536 causal tokens": "forward,1,1,1,65536,65536,64,causal",
    "forward and backward with dropout, 32,768 causal tokens": (
        "backward,1,1,1,32768,32768,64,causal,0.1"
    ),
}


def replace_section(name: str, text: str) -> None:
    page = DOCS / "performance.md"
    between = re.compile(f"(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", re.DOTALL)
    updated, found = between.subn(lambda _: f"\n{text.strip()}\n\n", page.read_text())
    if not found:
        raise SystemExit(f"{page} has no section marked {name}")
    page.write_text(updated)


def publish_results(path: Path) -> None:
    run = Run.from_json(path.read_text())
    if run.sweep_seed is None:
        replace_section("workloads", render(run))
        draw_chart(run, DOCS / "performance.svg")
    else:
        replace_section("sweep", render(run))


def publish_scaling(driver: Path) -> None:
    def figures(case: str, threads: int, report: str) -> list[str]:
        command = [str(driver), case, "f32", str(threads), report]
        line = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        print(line, end="")
        return re.findall(r"[\d.]+%?", line.partition("threads")[2])

    rows = [[name, *figures(shape, 2, "memory")] for name, shape in LONG_CALLS.items()]
    replace_section("memory", table(["one head of 64, f32, 2 threads", "MB allocated"], rows))
    rows = [[case.name, *figures(case.name, SIMULATED_THREADS, "balance")] for case in workloads()]
    header = ["case", "loops", "tasks", "threads used", "speed-up", "balance"]
    replace_section("balance", table(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["results", "scaling"])
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    (publish_results if args.what == "results" else publish_scaling)(args.path.resolve())


if __name__ == "__main__":
    main()
