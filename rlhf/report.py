"""Write one self-contained HTML page that shows a run, or compares several."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rlhf import cli
from rlhf.comparison.sides import runs_in
from rlhf.tracking.console import printable
from rlhf.tracking.html_report import page_start, render_report
from rlhf.tracking.run_summary import read_run
from rlhf.utils.files import write_output


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser("rlhf report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="or a sweep's folder")
    parser.add_argument(
        "--output", type=Path, help="default: report.html in the run, or comparison.html here"
    )
    options = parser.parse_args(arguments)
    folders = [folder for path in options.runs for folder in runs_in(path)]
    default = folders[0] / "report.html" if len(folders) == 1 else Path("comparison.html")
    output = (options.output or default).expanduser()

    def write() -> None:
        runs = [read_run(folder) for folder in folders]
        write_output(output, render_report(runs), page_start())
        print(printable(str(output)))

    return cli.as_exit_status(write)


if __name__ == "__main__":
    sys.exit(main())
