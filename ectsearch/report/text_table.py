"""Plain-text tables. Commands that must start quickly import this module, so it uses only the standard library."""

from collections.abc import Iterable, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, alignments: str = ">") -> str:
    """Format cells as aligned columns, separated by two spaces.

    Lines are never wrapped or truncated to the terminal width, so a log file keeps every digit.

    Args:
        header: Column titles. If empty, the table has no header line.
        rows: Formatted cells. Every row has the same length as a non-empty `header`.
        alignments: `<` (left) or `>` (right) per column. The last character applies to all remaining columns.

    Returns:
        The lines of the table, without trailing whitespace or a final newline.
    """
    lines = [header, *rows] if header else list(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    format_specs = [f"{alignments[min(index, len(alignments) - 1)]}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, line, format_specs, strict=True)).rstrip() for line in lines)
