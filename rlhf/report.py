"""Write one self-contained HTML page for a run, or a comparison: python -m rlhf.report RUN_DIR [RUN_DIR ...]"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rlhf import cli
from rlhf.tracking.html_report import render_report
from rlhf.utils.files import write_text


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m rlhf.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument(
        "--output", type=Path, help="default: report.html in the run, or comparison.html here"
    )
    options = parser.parse_args(arguments)
    default = options.runs[0] / "report.html" if len(options.runs) == 1 else Path("comparison.html")
    output = options.output or default

    def write() -> None:
        write_text(output, render_report(options.runs))
        print(output)

    return cli.as_exit_status(write)


if __name__ == "__main__":
    sys.exit(main())
