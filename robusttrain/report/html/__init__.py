"""A run as one self-contained HTML page. No torch, no scripts, nothing fetched."""

from pathlib import Path

from robusttrain.report.html.page import render_page
from robusttrain.report.html.record import read_run
from robusttrain.rundir.files import write_atomically


def write_report(run_dir: Path) -> Path:
    """Write report.html into the run folder, from whatever the folder holds so far."""
    path = run_dir / "report.html"
    page = render_page(read_run(run_dir))
    write_atomically(path, page.encode("utf-8", "replace"), durable=False)
    return path
