"""Rendering of a report as one self-contained HTML file."""

import base64
import logging
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2

from ectsearch import __version__
from ectsearch.errors import UserError
from ectsearch.report.blocks import FigureBlock, TableBlock
from ectsearch.report.evaluated_models import evaluate_runs
from ectsearch.report.plots.canvas import use_report_style
from ectsearch.report.sections import build_sections
from ectsearch.runs.run import Run
from ectsearch.storage.atomic import write_bytes

logger = logging.getLogger(__name__)


def write_report(
    runs: Sequence[Run],
    output_path: Path,
    *,
    data: Path | None = None,
    overwrite: bool = False,
    allow_mismatch: bool = False,
) -> Path:
    """Evaluate runs on a test split and write the HTML report.

    Args:
        runs: Runs to report on and compare.
        output_path: HTML file to write.
        data: Data set to test on, or None for the training data set of each run.
        overwrite: Whether to replace an existing file.
        allow_mismatch: Whether to warn instead of raising if `data` does not match a model's training inputs.

    Returns:
        `output_path`.

    Raises:
        UserError: `runs` is empty, a run cannot be evaluated, or `output_path` is invalid or cannot be written.
    """
    if not runs:
        raise UserError("runs is empty. Pass at least one run.")
    if output_path.is_dir() or output_path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {output_path} is not an HTML file path. Use a file name such as report.html.")
    if output_path.exists() and not overwrite:
        raise UserError(f"--out {output_path} already exists. Choose another path, or add --overwrite to replace it.")
    evaluated_runs = evaluate_runs(runs, data, allow_mismatch)
    logger.info("Rendering the report.")
    with use_report_style():
        sections = build_sections(evaluated_runs)
    html = _load_template().render(
        run_names=[evaluated_run.winner.name for evaluated_run in evaluated_runs],
        sections=sections,
        version=__version__,
        creation_time=datetime.now(UTC),
    )
    try:
        write_bytes(output_path, html.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"Cannot write --out {output_path}: {error.strerror}. Choose another path.") from error
    return output_path


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ectsearch.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["slug"] = lambda title: re.sub(r"[^a-z0-9]+", "-", title.lower())
    environment.tests["table"] = lambda block: isinstance(block, TableBlock)
    environment.tests["figure"] = lambda block: isinstance(block, FigureBlock)
    return environment.get_template("page.html")
