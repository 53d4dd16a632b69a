"""Define and load layouts, which specify the file columns and units of each schema quantity."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ectsearch.data.schema import FLAVOURS, JET_OWNERS, LABEL, VERTEX_TASK, Transform
from ectsearch.errors import UserError
from ectsearch.ingest.layout.inheritance import select_inherited_entries
from ectsearch.ingest.translation.config import detect_framework, translate_config
from ectsearch.ingest.translation.draft import IGNORED_KEYS
from ectsearch.yaml_files import parse_yaml, validate_content

BUILT_IN_DIRECTORY = Path(__file__).parent / "builtin"
# In detection order: a variant precedes the layout that it extends.
BUILT_IN_NAMES = (
    "alice",
    "zenodo",
    "jetset",
    "delphes",
    "pfnano",
    "ectsearch",
    "physlite",
    "jetclass",
    "deepntuples",
    "edm4hep",
)
OPTIONAL_KEYS = {
    "errors": ("d0_error", "z0_error"),
    "vertices": ("vertices", "vertex_summary"),
    "event": ("event",),
    "truth": ("truth",),
    "weight": ("weight",),
}
TRACKS = "tracks"  # the collection that has its own top-level section
# The factors by which reflections in z and in φ multiply a feature.
PARITY_FACTORS = {"even": (1, 1), "odd-z": (-1, 1), "odd-phi": (1, -1), "odd-both": (-1, -1)}
SHORT_FORM_KEYS = (*FLAVOURS, "tau")
MAX_NAME_COUNT = 127  # class and collection indices are stored as int8


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _validate_formula_texts(value: Any) -> Any:
    if not all(type(text) in (str, int, float) for text in _wrap_in_list(value)):
        raise ValueError("expected a column name, a formula or a number")
    return _wrap_in_list(value)


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", name):
        raise ValueError(
            f"{name!r} is not a valid name. Start with a letter, and use letters and digits separated by single "
            "underscores"
        )
    return name


def _validate_parity(parity: str) -> str:
    if parity not in PARITY_FACTORS:
        raise ValueError(
            f"{parity!r} is not a parity. Use even if no reflection changes the value, odd-z if z → -z negates it "
            "(as for η), odd-phi if φ → -φ negates it (as for d0), or odd-both"
        )
    return parity


# Formulas in order of preference: the first whose columns exist in the file is used. `keep` applies all of them.
Alternatives = Annotated[list[str | float], BeforeValidator(_validate_formula_texts), Field(min_length=1)]
CheckedColumn = Literal["jet_pt", "jet_mass", "track_pt", "track_d0", "track_z0", "track_d0_error", "track_z0_error"]
LabelCodes = Annotated[list[int], BeforeValidator(_wrap_in_list)]
ClassMembers = Annotated[list[int | str], BeforeValidator(_validate_formula_texts), Field(min_length=1)]
Name = Annotated[str, AfterValidator(_validate_name)]
OptionalGroup = Literal["errors", "vertices", "event", "truth", "weight"]


class Section(BaseModel):
    """The base class of layout sections, which are immutable and reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Units(Section):
    """The file's `momentum` and `length` units, and the schema columns whose units are `unchecked`."""

    momentum: Literal["MeV", "GeV", "TeV"]
    length: Literal["um", "mm", "cm", "m"]
    unchecked: Annotated[list[CheckedColumn], BeforeValidator(_wrap_in_list)] = []


class CustomColumn(Section):
    """The formulas `value` of a custom column. If it is `optional`, it is omitted for a file that lacks its columns."""

    value: Alternatives
    optional: bool = False

    @model_validator(mode="before")
    @classmethod
    def _expand_short_form(cls, content: Any) -> Any:
        return content if isinstance(content, dict | CustomColumn) else {"value": content}


class Target(CustomColumn):
    """A classification target with `categories`, or a regression target. A `transform` of None is inferred."""

    categories: list[Annotated[float, Field(allow_inf_nan=False)]] = []
    transform: Transform | None = None

    @model_validator(mode="after")
    def _check_categories(self) -> Self:
        if len(self.categories) == 1 or len(set(self.categories)) < len(self.categories):
            raise ValueError(f"categories is {self.categories}. List two or more values, each once")
        if self.categories and self.transform not in (None, "none"):
            raise ValueError(f"the transform {self.transform} does not apply to categories. Remove one of the two keys")
        return self


class Feature(Target):
    """A custom input. Its `parity` is a key of `PARITY_FACTORS`, or None to infer it from the training split."""

    parity: Annotated[str, AfterValidator(_validate_parity)] | None = None


class Reference(Section):
    """The scores of an existing tagger: a `discriminant`, or a formula under the name of each class."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Alternatives] = Field(init=False)

    discriminant: Alternatives | None = None
    optional: bool = False

    @property
    def class_scores(self) -> dict[str, Alternatives]:
        """The formulas by class name."""
        return self.__pydantic_extra__

    @model_validator(mode="after")
    def _check_single_form(self) -> Self:
        if self.class_scores if self.discriminant else len(self.class_scores) < 2:
            raise ValueError("set either discriminant, or a formula for each of two or more classes")
        return self


class ColumnOwner(Section):
    """The base class of the sections that have custom `features` and `targets`."""

    features: dict[Name, Feature] = {}
    targets: dict[Name, Target] = {}

    @model_validator(mode="after")
    def _check_names_are_distinct(self) -> Self:
        if shared_names := [name for name in self.features if name in self.targets]:
            raise ValueError(f"{shared_names[0]} is both a feature and a target. Rename one of them")
        return self


class JetSection(ColumnOwner):
    """Formulas for the jet kinematics, the `event` number, the jet `weight` and the jet selection `keep`."""

    pt: Alternatives
    eta: Alternatives
    phi: Alternatives | None = None
    mass: Alternatives | None = None
    event: Alternatives | None = None
    weight: Alternatives | None = None
    keep: Alternatives | None = None


class Label(Section):
    """The classes of jets.

    Attributes:
        column: The formula of the label code.
        classes: Each class's codes in `column`, or without `column`, the conditions of which one must be true.
        signal: The class that is stored first. Default: the first of `classes`.
        b: With `c`, `light` and `tau`, the codes of the short form of `classes`. It drops tau jets.
    """

    column: Alternatives | None = None
    classes: Annotated[dict[Name, ClassMembers], Field(max_length=MAX_NAME_COUNT)] = {}
    signal: str | None = None
    b: LabelCodes = []
    c: LabelCodes = []
    light: LabelCodes = []
    tau: LabelCodes = []

    @property
    def members_by_class(self) -> dict[str, list[int | str]]:
        """The codes or conditions of each class, with the signal first."""
        members = self.classes or {name: getattr(self, name) for name in FLAVOURS}
        return {name: members[name] for name in sorted(members, key=lambda name: name != self.signal)}

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if self.classes and (short_form_keys := [key for key in SHORT_FORM_KEYS if getattr(self, key)]):
            raise ValueError(f"both classes and {short_form_keys[0]} are set. Move {short_form_keys[0]} into classes")
        if len(self.classes) == 1:
            raise ValueError(f"classes has only {next(iter(self.classes))}. List two or more classes")
        if self.signal is not None and self.signal not in self.members_by_class:
            raise ValueError(f"signal is {self.signal!r}. Set it to one of {', '.join(self.members_by_class)}")
        members = [*(member for group in self.members_by_class.values() for member in group), *self.tau]
        if not members:
            raise ValueError("no label codes are listed. Set classes, or b, c and light")
        for member in members:
            if self.column and isinstance(member, str):
                raise ValueError(f"{member!r} is not an integer code. Remove column to define classes by formulas")
            if not self.column and isinstance(member, int):
                raise ValueError(f"the code {member} requires column. Set it, or define each class by a formula")
            if members.count(member) > 1:
                raise ValueError(f"the {'code' if self.column else 'formula'} {member} is listed twice")
        return self


class Association(Section):
    """The association of a collection's items with jets, in a file with one entry per event.

    Attributes:
        delta_r: Assigns each item to the nearest jet within this distance in (η, φ).
        jet_index: The jet of each link, as an index within the event.
        track_index: The item of each link, as an index within the event. Without it, link i is item i. Without
            `jet_index`, it is a synonym of `track_indices`.
        track_indices: One list per jet of its items, as indices within the event.
    """

    delta_r: Annotated[float, Field(gt=0)] | None = None
    jet_index: Alternatives | None = None
    track_index: Alternatives | None = None
    track_indices: Alternatives | None = None

    @model_validator(mode="after")
    def _check_single_method(self) -> Self:
        methods = (self.delta_r, self.jet_index or self.track_index, self.track_indices)
        if sum(method is not None for method in methods) != 1:
            raise ValueError("set either delta_r, or jet_index with or without track_index, or track_indices")
        return self


class TrackSection(ColumnOwner):
    """Formulas for the quantities and the masks of a collection's items.

    Attributes:
        valid: False for padding.
        measured: False for a candidate without track information.
        keep: The selection, which a model also applies at inference.
        keep_neutral: Whether to keep items with zero charge or without track information.
        z0_origin: The point from which the file measures `z0`.
        max_count: The number of leading items to keep per jet, or None for all.
        association: How items are assigned to jets, or None if the file has one list per jet.
        optional: Whether the collection is omitted for a file that lacks its columns.
    """

    pt: Alternatives | None = None
    eta: Alternatives | None = None
    phi: Alternatives | None = None
    charge: Alternatives | None = None
    d0: Alternatives | None = None
    z0: Alternatives | None = None
    d0_error: Alternatives | None = None
    z0_error: Alternatives | None = None
    valid: Alternatives | None = None
    measured: Alternatives | None = None
    keep: Alternatives | None = None
    keep_neutral: bool = False
    z0_origin: Literal["primary_vertex", "detector"] = "primary_vertex"
    max_count: Annotated[int, Field(gt=0, lt=2**31, strict=True)] | None = None
    association: Association | None = None
    optional: bool = False

    @model_validator(mode="after")
    def _check_quantities(self) -> Self:
        if (self.d0_error is None) != (self.z0_error is None):
            raise ValueError("set both d0_error and z0_error, or neither")
        if self.d0_error and not (self.d0 and self.z0):
            raise ValueError("d0_error and z0_error require d0 and z0. Set those, or list the errors under features")
        if self.z0_origin == "detector" and not (self.z0 and self.pt):
            raise ValueError("`z0_origin: detector` requires z0 and pt. Set them, or remove z0_origin")
        if not any((self.pt, self.eta, self.phi, self.charge, self.d0, self.z0, self.features)):
            raise ValueError("the collection has no inputs. Set pt, eta and phi, or features")
        return self


class Vertices(Section):
    """Per-vertex formulas for the `flight` distance, the number of `tracks` and the `jet_index` within the event."""

    flight: Alternatives
    tracks: Alternatives
    jet_index: Alternatives | None = None


class VertexSummary(Section):
    """Per-jet formulas for the vertex `count`, the maximum flight distance and the maximum tracks per vertex."""

    count: Alternatives
    max_flight: Alternatives
    max_tracks: Alternatives


class Truth(Section):
    """Formulas for the generator-level vertices.

    Attributes:
        track_vertex: Each track's vertex: an index into `vertex_flight`, or else an ID with 0 for the primary vertex.
        vertex_flight: One list of vertex flight distances per jet.
        vertex_summary: Per-jet summaries, as an alternative to `vertex_flight`.
    """

    track_vertex: Alternatives | None = None
    vertex_flight: Alternatives | None = None
    vertex_summary: VertexSummary | None = None


class Signature(Section):
    """The conditions that distinguish a built-in variant from its base layout. They never use labels or truth.

    Attributes:
        lacks: The columns that the file must not have.
        floats: The columns that must have a float dtype.
    """

    lacks: list[str] = []
    floats: list[str] = []


class Layout(Section):
    """A mapping from the columns of a file to the schema. `docs/layouts.md` describes each section.

    Attributes:
        name: The name of a built-in layout, or the path of the YAML file.
        tree: The name or glob of the TTree or RNTuple to read, if several match.
        association: The association of `tracks`, unless that section has its own.
        optional: The groups of quantities that a file may lack.
    """

    name: str
    tree: str | None = None
    units: Units
    jets: JetSection
    label: Label | None = None
    tracks: TrackSection | None = None
    association: Association | None = None
    collections: Annotated[dict[Name, TrackSection], Field(max_length=MAX_NAME_COUNT)] = {}
    vertices: Vertices | None = None
    vertex_summary: VertexSummary | None = None
    truth: Truth = Truth()
    spectators: dict[Name, CustomColumn] = {}
    references: dict[Name, Reference] = {}
    optional: Annotated[list[OptionalGroup], BeforeValidator(_wrap_in_list)] = []
    signature: Signature = Signature()

    @property
    def collection_sections(self) -> dict[str, TrackSection]:
        """All collections by name, in stored order: `tracks` is first."""
        return ({TRACKS: self.tracks} if self.tracks else {}) | self.collections

    def get_association(self, collection: str) -> Association | None:
        """Return the association of the collection called `collection`."""
        return self.collection_sections[collection].association or (self.association if collection == TRACKS else None)

    @model_validator(mode="after")
    def _check_single_vertex_source(self) -> Self:
        if self.vertices and self.vertex_summary:
            raise ValueError("set vertices or vertex_summary, not both")
        return self

    @model_validator(mode="after")
    def _check_collections(self) -> Self:
        if not self.collection_sections:
            raise ValueError("tracks: the layout has no collection. Add tracks, or an entry under collections")
        if reserved_names := [name for name in self.collections if name in (TRACKS, *JET_OWNERS)]:
            raise ValueError(f"collections.{reserved_names[0]}: this name is a top-level key. Rename the collection")
        if self.association and (not self.tracks or self.tracks.association):
            raise ValueError("association: this key applies only to tracks. Move it into the collection's section")
        for name, section in self.collection_sections.items():
            association = self.get_association(name)
            if association and association.delta_r and not (self.jets.phi and section.eta and section.phi):
                raise ValueError(f"association.delta_r requires jets.phi, and eta and phi in {name}. Set them")
        return self

    @model_validator(mode="after")
    def _check_target_names(self) -> Self:
        names = [name for section in (self.jets, *self.collection_sections.values()) for name in section.targets]
        for name in names:
            if name in (VERTEX_TASK, LABEL):
                raise ValueError(f"targets.{name}: {name} is the name of a built-in task. Rename the target")
            if names.count(name) > 1:
                raise ValueError(f"targets.{name}: two sections have a target with this name. Rename one of them")
        return self

    @model_validator(mode="after")
    def _check_reference_classes(self) -> Self:
        classes = list(self.label.members_by_class) if self.label else []
        for name, reference in self.references.items():
            if not reference.optional and (keys := [key for key in reference.class_scores if key not in classes]):
                raise ValueError(
                    f"references.{name}.{keys[0]}: the label has no such class. Use "
                    f"{', '.join([*classes, 'discriminant'])}"
                )
        return self


class LayoutRecord(Section):
    """The stored description of how an input file was read. Manifests and checkpoints contain these records.

    Attributes:
        layout: The layout that was used.
        columns: The file columns that were read, which determine the selected alternatives.
        built_in: The name of the built-in layout that the file matches, even if another layout was used.
    """

    layout: Layout
    columns: list[str]
    built_in: str | None


def load_layout(name_or_path: str | Path, input_files: Sequence[Path] = ()) -> Layout:
    """Load a built-in layout, a layout file, a weaver data config or a Salt config.

    Args:
        name_or_path: The layout's name or the YAML file's path.
        input_files: The labelled files to be read, which may store the class names of a Salt config.

    Raises:
        UserError: If the file is missing or invalid.
    """
    if str(name_or_path) in BUILT_IN_NAMES:
        return load_built_in_layout(str(name_or_path))
    path = Path(name_or_path)
    if not path.exists():
        raise UserError(
            f"The layout {path} is neither an existing file nor a built-in layout. Set --layout to a YAML file, or to "
            f"one of: {', '.join(sorted(BUILT_IN_NAMES))}."
        )
    return _read_layout(path, str(path), input_files)


@cache
def load_built_in_layout(name: str) -> Layout:
    """Load the layout `name`, which must be in `BUILT_IN_NAMES`."""
    return _read_layout(BUILT_IN_DIRECTORY / f"{name}.yaml", name)


def _read_layout(path: Path, name: str, input_files: Sequence[Path] = ()) -> Layout:
    content = parse_yaml(path, name)
    if not isinstance(content, dict):
        raise UserError(f"{name} is not a layout: expected a mapping with the keys units, jets, label and tracks.")
    if detect_framework(content):
        content = translate_config(content, name, {}, input_files)
    elif (parent := content.pop("extends", None)) in BUILT_IN_NAMES:
        base = load_built_in_layout(parent).model_dump(exclude_unset=True)
        content = _extend_layout(select_inherited_entries(base, content), content)
    elif parent is not None:
        parent_path = path.parent / str(parent)
        config: Any = parse_yaml(parent_path, str(parent_path)) if parent_path.is_file() else None
        if not detect_framework(config):
            raise UserError(
                f"{name}: extends: {parent!r} is not one of {', '.join(sorted(BUILT_IN_NAMES))}, or the path of a "
                "weaver or Salt config relative to this file."
            )
        base = translate_config(config, str(parent_path), content, input_files)
        content.pop(IGNORED_KEYS, None)
        content = _extend_layout(base, content)
    return validate_content(Layout, {**content, "name": name}, name)


def _extend_layout(base: dict[str, Any], overrides: dict[Any, Any]) -> Any:
    # An overridden group becomes required. Otherwise a misspelt column would be treated as a missing optional one.
    sections = [overrides.get(key) for key in ("jets", TRACKS)]
    overridden_keys = set(overrides).union(*(section for section in sections if isinstance(section, dict)))
    optional_groups = _wrap_in_list(base.get("optional", []))
    base["optional"] = [group for group in optional_groups if overridden_keys.isdisjoint(OPTIONAL_KEYS[group])]
    if isinstance(tracks := overrides.get(TRACKS, {}), dict | None) and (tracks is None or "association" in tracks):
        base.pop("association", None)
    if base.get("label") and isinstance(label := overrides.get("label"), dict):
        base["label"] = _select_inherited_label_keys(base["label"], label)
    return _merge_sections(base, overrides)


def _select_inherited_label_keys(base: dict[str, Any], overrides: dict[Any, Any]) -> dict[str, Any]:
    """Return the part of the label `base` that `overrides` inherits. Classes are replaced, never merged."""
    if isinstance(classes := overrides.get("classes"), dict):
        has_formulas = any(isinstance(member, str) for group in classes.values() for member in _wrap_in_list(group))
        return {} if has_formulas else {"column": base.get("column")}
    if base.get("classes") and not overrides.keys().isdisjoint(SHORT_FORM_KEYS):
        return {"column": base.get("column")}
    return base


def _merge_sections(base: Any, overrides: Any) -> Any:
    """Merge `overrides` into `base`. None removes a key, and an entry whose formulas are overridden is required."""
    if isinstance(base, str) and isinstance(overrides, dict):
        base = {"value": base}  # the short form of a translated feature or target
    if not (isinstance(base, dict) and isinstance(overrides, dict)):
        return overrides
    merged = base | {key: _merge_sections(base.get(key), value) for key, value in overrides.items()}
    has_new_formula = any(
        isinstance(base.get(key), list) and key != "categories" and overrides[key] for key in overrides
    )
    if base.get("optional") is True and has_new_formula:
        merged["optional"] = overrides.get("optional", False)
    return {key: value for key, value in merged.items() if value is not None or key not in base}
