"""Read TTrees and RNTuples from ROOT files."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np
import uproot
from uproot.interpretation.identify import UnknownInterpretation

from ectsearch.errors import UserError
from ectsearch.ingest.columns import Column
from ectsearch.ingest.sources.table import Table, compute_chunk_size

# A vector of a class, such as `vector<vector<ElementLink<...> > >`. ROOT's class names contain a capital letter.
RECORD_VECTOR_PATTERN = re.compile(r".*(vector|RVec)<[\w:]*[A-Z]")


@contextmanager
def open_tables(path: Path) -> Iterator[list[Table]]:
    """Open each TTree and RNTuple in the ROOT file at `path` as a table."""
    # Pass a file object, because uproot interprets ':' and '::' in a path as an object path or a URL.
    with path.open("rb") as stream, uproot.open(stream, array_cache=None) as directory:
        if directory.file.fEND > path.stat().st_size:
            raise EOFError(f"expected {directory.file.fEND:,} bytes, found {path.stat().st_size:,}")
        if not directory.fSeekKeys:  # otherwise the output of a crashed job would be mistaken for an empty file
            raise EOFError("the program that wrote it did not close it")
        # A name without a cycle selects the highest cycle. Lower cycles are autosaves of the same entries.
        class_names = directory.classnames(cycle=False)
        table_classes: dict[str, Callable[[str, Any], Table]] = {
            "TTree": TTreeTable,
            "TNtuple": TTreeTable,
            "TNtupleD": TTreeTable,
            "ROOT::RNTuple": RNTupleTable,
        }
        yield [
            table_classes[class_name](name, directory[name])
            for name, class_name in class_names.items()
            if class_name in table_classes
        ]


class TTreeTable(Table):
    """The leaf branches of the uproot TTree `tree`, whose key in the file is `name`.

    The members of an unsplit vector of records, or of a leaf list, are separate columns: `GhostTrack.m_persIndex`.
    """

    def __init__(self, name: str, tree: Any) -> None:
        self.name, self.entry_count = name, tree.num_entries
        self._branches = {_get_full_name(branch): branch for branch in tree.itervalues() if not branch.branches}
        self._locations = {  # column name -> branch name and member path
            ".".join([branch_name, *members]): (branch_name, members)
            for branch_name, branch in self._branches.items()
            for members in _list_member_paths(branch)
        }
        self.columns: Sequence[str] = list(self._locations)

    def iter_chunks(self, names: Sequence[str]) -> Iterator[dict[str, Column]]:
        locations = {name: self._locations[name] for name in names}
        branches = {branch_name: self._branches[branch_name] for branch_name, _ in locations.values()}
        total_bytes = sum(branch.uncompressed_bytes for branch in branches.values())
        chunk_size = compute_chunk_size(self.entry_count, total_bytes)
        iterators = [_iter_arrays(branch, chunk_size) for branch in branches.values()]
        for results in zip(*iterators, strict=True):
            arrays = dict(zip(branches, results, strict=True))
            yield {
                name: _convert_to_column(arrays[branch_name][members] if members else arrays[branch_name])
                for name, (branch_name, members) in locations.items()
            }


def _iter_arrays(branch: uproot.TBranch, chunk_size: int) -> Iterator[ak.Array]:
    # `iterate` yields nothing for such a branch, which would be mistaken for an empty file.
    if isinstance(branch.interpretation, UnknownInterpretation):
        raise UserError(f"uproot cannot read the type of the branch {branch.name}. Use a numeric column in the layout.")
    if 0 < branch.num_entries <= chunk_size:
        yield branch.array()
    else:  # `iterate` reuses a basket that spans two chunks, but first visits every branch of the tree
        yield from (array for (array,) in branch.iterate(step_size=chunk_size, how=tuple))


def _list_member_paths(branch: uproot.TBranch) -> list[tuple[str, ...]]:
    """Return the path of each member of the records in `branch`, or one empty path if it has no records."""
    # Interpreting every branch would take seconds in a file with thousands of them.
    class_name = branch.member("fClassName", none_if_missing=True) or ""
    if len(branch.member("fLeaves")) < 2 and not RECORD_VECTOR_PATTERN.match(class_name):
        return [()]
    try:
        paths = branch.interpretation.awkward_form(branch.file).columns()
    except Exception:  # uproot has no common exception for a class that it cannot read, and the branch may be unused
        return [()]
    return [tuple(path.split(".")) if path else () for path in paths] or [()]


class RNTupleTable(Table):
    """The fields of the uproot RNTuple `ntuple`, whose key in the file is `name`."""

    def __init__(self, name: str, ntuple: Any) -> None:
        self.name, self.entry_count, self._ntuple = name, ntuple.num_entries, ntuple
        self.columns: Sequence[str] = ntuple.keys()

    def iter_chunks(self, names: Sequence[str]) -> Iterator[dict[str, Column]]:
        # uproot always decompresses an entire cluster, so reading smaller ranges would repeat that work.
        for cluster in self._ntuple.cluster_summaries:
            entry_start = cluster.num_first_entry
            entry_stop = entry_start + cluster.num_entries
            arrays = self._ntuple.arrays(filter_name=names, entry_start=entry_start, entry_stop=entry_stop)
            fields = {name: arrays[name if name in arrays.fields else tuple(name.split("."))] for name in names}
            chunk_size = compute_chunk_size(len(arrays), arrays.nbytes)
            for start in range(0, len(arrays), chunk_size):
                yield {name: _convert_to_column(field[start : start + chunk_size]) for name, field in fields.items()}


def _get_full_name(branch: uproot.TBranch) -> str:
    """Return the dotted name of `branch`. The members of a split object may already have its name as a prefix."""
    if branch.top_level or branch.name.startswith(branch.parent.name):
        return branch.name
    return f"{_get_full_name(branch.parent).rstrip('.')}.{branch.name}"


def _convert_to_column(array: ak.Array) -> Column:
    content, lengths = array.layout, []
    while content.purelist_depth > 1:
        lists = content.to_ListOffsetArray64(True) if content.is_list else ak.to_layout(ak.from_regular(content))
        offsets = np.asarray(lists.offsets)
        lengths.append(np.diff(offsets))
        content = lists.content[: offsets[-1]]
    values = content.data if content.is_numpy else ak.to_numpy(ak.fill_none(content, np.nan))
    return Column(values, tuple(lengths))
