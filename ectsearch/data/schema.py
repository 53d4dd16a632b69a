"""The columns of prepared jets. Momenta are in GeV, lengths in mm, and φ is in [-π, π].

A jet has one packed list of constituents, which the code calls tracks. It contains the items of every collection
(tracks, neutrals, vertices), ordered by collection and then by descending pT. All collections share the columns of
the standard quantities; an item whose collection lacks one has its value in `FILL_VALUES`, and 0 in the custom
columns of other collections. Such a value is never one of the item's features.

Impact parameters are relative to the primary vertex and have no lifetime sign: a straight track passes through
(d0 sin φ, -d0 cos φ, z0).
"""

from collections.abc import Collection as Container
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ectsearch.storage.formats.base import FormatError

FLAVOURS = ("b", "c", "light")  # the classes of the paper's schema
SPLITS = ("train", "valid", "test")

LABEL = "flavour"  # an index into `Schema.classes`
JET_COLUMNS = ("jet_pt", "jet_eta", "jet_phi", "jet_mass")
TRACK_COLUMNS = ("track_pt", "track_eta", "track_phi", "track_charge", "track_d0", "track_z0")

# The following groups are optional. A data set has all columns of a group or none.
ERROR_COLUMNS = ("track_d0_error", "track_z0_error")
# The input file's reconstructed secondary vertices: their count, maximum flight distance and maximum track count.
VERTEX_COLUMNS = ("vertex_count", "vertex_max_flight", "vertex_max_tracks")
TRUTH_VERTEX_COLUMNS = tuple(f"truth_{name}" for name in VERTEX_COLUMNS)
# The ID of a track's generator vertex within its jet: 0 for the primary vertex, and negative if unknown.
TRUTH_TRACK_VERTEX = "truth_track_vertex"
# Each item's index into `Schema.collections`, as int8. Stored only if there are several collections.
COLLECTION_INDEX = "track_collection"
JET_WEIGHT = "jet_weight"
# A hash of a jet's input file and entry. Shards store it, but `DataSet.columns` does not list it.
SOURCE_KEY = "source_key"

JET_QUANTITIES = ("pt", "eta", "phi", "mass")
TRACK_QUANTITIES = ("pt", "eta", "phi", "charge", "d0", "z0", "d0_error", "z0_error")
# The stored value of a quantity that the layout does not map. A string names the jet column whose value is used.
FILL_VALUES: dict[str, float | str] = {
    "jet_phi": 0.0,
    "jet_mass": 0.0,
    "track_pt": 1.0,
    "track_eta": "jet_eta",
    "track_phi": "jet_phi",
    "track_charge": 0.0,
    "track_d0": 0.0,
    "track_z0": 0.0,
    "track_d0_error": 1.0,
    "track_z0_error": 1.0,
    TRUTH_TRACK_VERTEX: -1,
}
# The owners of custom per-jet columns. No collection may have one of these names.
JET_OWNERS = ("jets", "spectators", "references")
KEY_SEPARATOR = "__"
# The name of the auxiliary task on `TRUTH_TRACK_VERTEX`.
VERTEX_TASK = "vertex"

type Role = Literal["feature", "target", "spectator", "reference"]
type Transform = Literal["none", "log", "soft_log"]


@dataclass(frozen=True)
class Column:
    """A column that the layout defines. It stores raw values: float32, or a spectator's or weight's float64 or int64.

    Attributes:
        owner: A collection's name, or one of `JET_OWNERS`.
        name: Its name in the layout. A reference's is `TAGGER__CLASS` or `TAGGER__discriminant`.
        role: How the column is used. Only `feature` columns are model inputs.
        categories: The values of a categorical column, or () for a continuous one. Other values match no category.
        transform: `log` is log(x / scale), and `soft_log` is sign(x) log(1 + |x| / scale).
        scale: The transform's scale, in the column's unit.
        sentinel: A value such as -999 that means missing, as non-finite values do.
        has_missing: Whether the training split has missing values. The model then also gets a flag for them.
        median: The value that replaces a missing one.
        parity: The factors, 1 or -1, by which reflections in z and in φ multiply the value. None if unknown.
    """

    owner: str
    name: str
    role: Role = "feature"
    categories: tuple[float, ...] = ()
    transform: Transform = "none"
    scale: float = 1.0
    sentinel: float | None = None
    has_missing: bool = False
    median: float = 0.0
    parity: tuple[int, int] | None = (1, 1)

    @property
    def key(self) -> str:
        """The name of the stored column, such as `tracks__pixel_hits`."""
        return f"{self.owner}{KEY_SEPARATOR}{self.name}"

    @property
    def qualified_name(self) -> str:
        """The name in messages and settings, such as `tracks.pixel_hits`."""
        return f"{self.owner}.{self.name}"

    @property
    def is_per_jet(self) -> bool:
        """Whether it has one value per jet, instead of one per constituent."""
        return self.owner in JET_OWNERS


@dataclass(frozen=True)
class Collection:
    """The per-jet list `name`, of at most `max_count` items. `quantities` is a subset of `TRACK_QUANTITIES`."""

    name: str
    quantities: tuple[str, ...] = TRACK_QUANTITIES
    max_count: int | None = None


@dataclass(frozen=True)
class Schema:
    """The class, collection and column definitions of a data set. The default is the paper's schema.

    Attributes:
        classes: The names of the values of `LABEL`. The first is the signal. Unlabelled data has one class.
        jet_quantities: The subset of `JET_QUANTITIES` that the layout maps.
        collections: The constituent collections, in stored order. Never empty.
        columns: The custom columns. Target names are unique.
    """

    classes: tuple[str, ...] = FLAVOURS
    jet_quantities: tuple[str, ...] = JET_QUANTITIES
    collections: tuple[Collection, ...] = (Collection("tracks"),)
    columns: tuple[Column, ...] = ()

    def get_columns(self, role: Role, owner: str | None = None) -> list[Column]:
        """Return the custom columns with `role`, and with `owner` if that is given."""
        return [column for column in self.columns if column.role == role and owner in (None, column.owner)]

    def get_collection_index(self, name: str) -> int:
        """Return the value of `COLLECTION_INDEX` for the collection `name`."""
        return [collection.name for collection in self.collections].index(name)

    def get_auxiliary_tasks(self, stored_columns: Container[str]) -> list[str]:
        """Return the names of all tasks that a data set with this schema and `stored_columns` has targets for."""
        vertex_tasks = [VERTEX_TASK] if TRUTH_TRACK_VERTEX in stored_columns else []
        return [*vertex_tasks, *(column.name for column in self.get_columns("target"))]

    def get_target(self, name: str) -> Column:
        """Return the target column called `name`."""
        return next(column for column in self.get_columns("target") if column.name == name)

    def has_quantities(self, *quantities: str) -> bool:
        """Return whether one collection has all of `quantities`."""
        return any(set(quantities) <= set(collection.quantities) for collection in self.collections)

    def to_record(self) -> dict[str, Any]:
        """Return the schema as plain values, for `from_record`. The field names of these classes are stored keys."""
        return asdict(self)

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Schema":
        """Rebuild a schema from `record`, also after JSON has turned its tuples into lists."""

        def restore_tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

        collections = tuple(Collection(**restore_tuples(fields)) for fields in record["collections"])
        columns = tuple(Column(**restore_tuples(fields)) for fields in record["columns"])
        return Schema(tuple(record["classes"]), tuple(record["jet_quantities"]), collections, columns)


PAPER_SCHEMA = Schema()


def is_track_column(key: str) -> bool:
    """Return whether the stored column `key` has one value per constituent."""
    owner, separator, _ = key.partition(KEY_SEPARATOR)
    return owner not in JET_OWNERS if separator else key.startswith("track_") or key == TRUTH_TRACK_VERTEX


def deserialize_schema(record: Any) -> Schema:
    """Return the schema that was stored as `record`, or raise `FormatError`."""
    try:
        return Schema.from_record(record)
    except (KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"its schema is invalid: {error!r}") from error
