"""Sample the columns of an unknown file, group them into collections and identify them by name."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from ectsearch.errors import UserError
from ectsearch.ingest.columns import Column
from ectsearch.ingest.sources import read_chunks
from ectsearch.ingest.sources.table import Table

SAMPLE_ENTRY_COUNT = 1000
MAX_SAMPLED_COLUMN_COUNT = 500  # NanoAOD has thousands of columns, and reading each takes milliseconds
ERROR_SUFFIX = r"_?(err|error|unc|uncertainty|sigma)"
# All patterns apply to snake-case names. These match the last words of a name.
QUANTITY_PATTERNS = {
    **{name: name for name in ("eta", "phi")},
    "pt": "p_?t",
    **{f"p{axis}": f"p{axis}|momentum_{axis}" for axis in "xyz"},
    "mass": "mass|m",
    "charge": "charge|q",
    "d0": "(d0|dxy)(_?val)?",
    "z0": "(z0|dz)(_?val)?",
    "d0_error": f"(d0|dxy){ERROR_SUFFIX}|(error|sigma)_(d0|dxy)",
    "z0_error": f"(z0|dz){ERROR_SUFFIX}|(error|sigma)_(z0|dz)",
    "valid": "valid|mask",
    "jet_index": "jet_?(idx|index)",
    "event": "(event|evt)(_?(number|num|no|nr|id))?",
    "weight": "(?<!tau_)weight",
}
TRUTH_PATTERN = (
    r"truth|flav|label|parton|pdg|ancestor|mother|parent"
    r"|(^|_)(true|gen(jet|part)?|mc|sim|prod|origin|target)(_|$)|(^|_)(vtx|vertex)_?(index|idx|id)$"
    r"|(?<!charged_)(?<!neutral_)(?<!charged)(?<!neutral)hadron"
    r"|(^|_)(is|from)_?(phys_|leptonic_)*(g?bb?|g?cc?|u|d|ud|s|g|light|tau|signal|undefined)(_|$)"
)
TRACK_PATTERN = r"trk|track|cand|cpf|part|const"
TRIGGER_PATTERN = r"^(hlt|l1|flag)_|trig"
METADATA_PATTERN = r"meta|param|config|header|bookkeep|cut_?flow|lumi|provenance|(^|_)runs?$"


def convert_to_snake_case(name: str) -> str:
    """Return the ASCII words of `name` in lower case, joined by underscores: `Aux:TrackD0` gives `aux_track_d0`."""
    separated_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", name)
    return "_".join(re.findall(r"[a-z0-9]+", separated_name.lower()))


def matches_pattern(name: str, pattern: str) -> bool:
    """Return whether the regular expression `pattern` occurs in the snake-case form of `name`."""
    return re.search(pattern, convert_to_snake_case(name)) is not None


def is_truth_name(name: str) -> bool:
    """Return whether the column `name` may contain generator truth."""
    return matches_pattern(name, TRUTH_PATTERN)


def list_quantity_columns(names: Collection[str], quantity: str) -> list[str]:
    """Return those `names` that match `QUANTITY_PATTERNS[quantity]` and are not truth, shortest first."""
    pattern = rf"(^|_|jet|trk|track)(?<!delta_)(?<!log_)(?<!abs_)(?<!rel_)({QUANTITY_PATTERNS[quantity]})$"
    return sorted((name for name in names if matches_pattern(name, pattern) and not is_truth_name(name)), key=len)


@dataclass(frozen=True)
class ColumnGroup:
    """Samples of `columns` with equal list lengths, by name."""

    columns: dict[str, Column]

    @property
    def first_column(self) -> Column:
        """The first column, whose list lengths are those of the group."""
        return next(iter(self.columns.values()))

    @property
    def prefix(self) -> str:
        """The snake-case words that precede the group's momentum, or else those that start all its names."""
        if momentum_column := self.find_column("pt") or self.find_column("px"):
            return re.sub(r"_?(p_?t|px|momentum_x)$", "", convert_to_snake_case(momentum_column))
        word_lists = [convert_to_snake_case(name).split("_")[:-1] for name in self.columns]
        shared_words = takewhile(lambda words: len(set(words)) == 1, zip(*word_lists, strict=False))
        return "_".join(words[0] for words in shared_words)

    @property
    def is_truth(self) -> bool:
        """Whether the group contains generator particles, or only columns that may be truth."""
        has_status = any(matches_pattern(name, "generator_status|^particle_status$") for name in self.columns)
        return has_status or all(map(is_truth_name, self.columns))

    def find_column(self, quantity: str) -> str | None:
        """Return the most probable column for `quantity`, a key of `QUANTITY_PATTERNS`, or None."""
        return next(iter(list_quantity_columns(self.columns, quantity)), None)


def select_jet_table(tables: Sequence[Table]) -> Table:
    """Return the one of `tables` that most probably contains jets instead of metadata."""
    return max(
        tables,
        key=lambda table: (
            table.entry_count > 0,
            not matches_pattern(table.name.rpartition("/")[2], METADATA_PATTERN),
            any(list_quantity_columns(table.columns, quantity) for quantity in ("pt", "px")),
            table.entry_count > 1,
            table.entry_count * len(table.columns),
        ),
    )


def group_columns(table: Table) -> list[ColumnGroup]:
    """Group the readable numeric columns of `table` by their list lengths in its first entries.

    Beyond `MAX_SAMPLED_COLUMN_COUNT` columns, those named like jets or tracks take precedence, then the shortest names.
    """
    names = list(table.columns)
    if len(names) > MAX_SAMPLED_COLUMN_COUNT:
        ranked_names = sorted(names, key=lambda name: (_get_name_rank(name), len(name)))
        names = list(filter(set(ranked_names[:MAX_SAMPLED_COLUMN_COUNT]).__contains__, names))
    samples = {name: sample for name in names if (sample := _read_sample(table, name)) is not None}
    entry_count = min((sample.entry_count for sample in samples.values()), default=0)
    columns_by_lengths: dict[tuple[bytes, ...], dict[str, Column]] = defaultdict(dict)
    for name, sample in samples.items():
        column = _copy_first_entries(sample, entry_count)
        columns_by_lengths[tuple(lengths.astype(np.int64).tobytes() for lengths in column.lengths)][name] = column
    return [group for columns in columns_by_lengths.values() for group in _split_by_prefix(ColumnGroup(columns))]


def _get_name_rank(name: str) -> int:
    if matches_pattern(name, TRIGGER_PATTERN):
        return 2
    return 0 if matches_pattern(name, f"jet|{TRACK_PATTERN}") else 1


def _read_sample(table: Table, name: str) -> Column | None:
    try:
        chunk = next(read_chunks(table, [name]), None)
    except UserError:  # strings and objects cannot be inputs
        return None
    return _copy_first_entries(chunk[name], SAMPLE_ENTRY_COUNT) if chunk else None


def _copy_first_entries(column: Column, entry_count: int) -> Column:
    item_count, lengths = entry_count, []
    for level_lengths in column.lengths:
        lengths.append(level_lengths[:item_count].copy())
        item_count = int(lengths[-1].sum())
    return Column(column.values[:item_count].copy(), tuple(lengths))


def _split_by_prefix(group: ColumnGroup) -> list[ColumnGroup]:
    """Split a group of fixed-length lists by name prefix, because different collections may have the same padding."""
    lengths = group.first_column.lengths
    if not lengths or len(np.unique(lengths[-1])) > 1:
        return [group]
    marker_names = list_quantity_columns(group.columns, "pt") or list_quantity_columns(group.columns, "d0")
    prefixes = {ColumnGroup({name: group.columns[name]}).prefix for name in marker_names}
    columns_by_prefix: dict[str, dict[str, Column]] = defaultdict(dict)
    for name, column in group.columns.items():
        snake_case_name = convert_to_snake_case(name)
        matching_prefixes = [prefix for prefix in prefixes if snake_case_name.startswith(prefix)]
        default_prefix = snake_case_name.partition("_")[0] if prefixes else ""
        prefix = name.rpartition(".")[0] or max(matching_prefixes, key=len, default=default_prefix)
        columns_by_prefix[prefix][name] = column
    return [ColumnGroup(columns) for columns in columns_by_prefix.values()]
