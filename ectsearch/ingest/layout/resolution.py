"""Resolve a layout against the columns of one file, selecting one formula per quantity."""

import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from ectsearch.data import schema as standard
from ectsearch.data.schema import (
    COLLECTION_INDEX,
    ERROR_COLUMNS,
    JET_COLUMNS,
    JET_QUANTITIES,
    JET_WEIGHT,
    KEY_SEPARATOR,
    LABEL,
    TRACK_COLUMNS,
    TRACK_QUANTITIES,
    TRUTH_TRACK_VERTEX,
    TRUTH_VERTEX_COLUMNS,
    VERTEX_COLUMNS,
    Column,
    Role,
    Schema,
)
from ectsearch.errors import UserError
from ectsearch.ingest.layout.formulas import Formula, Operation, join_conditions, list_columns, parse_formula
from ectsearch.ingest.layout.spec import (
    PARITY_FACTORS,
    TRACKS,
    Alternatives,
    CustomColumn,
    Feature,
    Layout,
    Target,
    VertexSummary,
)

UNLABELLED_CLASS = "all"
MASK_QUANTITIES = ("valid", "measured", "keep")
LINK_QUANTITIES = ("jet_index", "track_index", "track_indices")


def get_group_name(kind: str, collection: str) -> str:
    """Return the key in `ResolvedLayout.formulas` of the `kind` of formulas, track or link, of `collection`."""
    return kind if collection == TRACKS else f"{kind}{KEY_SEPARATOR}{collection}"


def get_class_key(class_name: str) -> str:
    """Return the name of the jet quantity that is true for `class_name`, in a label without a column."""
    return f"{LABEL}{KEY_SEPARATOR}{class_name}"


@dataclass
class ResolvedLayout:
    """The formulas that a layout selects for one file.

    Attributes:
        layout: The source of the formulas.
        available_columns: The names of all columns in the file.
        model_schema: The schema that determines which collections and features are read, or None to read all.
        formulas: Formulas by group (jet, vertex, truth_vertex, and see `get_group_name`), then by quantity.
        custom_columns: The custom columns that are read. The quantity of each is its key.
        unspecified_transforms: The keys of the continuous features and targets for which the layout sets no transform.
        missing_columns: The columns that the layout requires and the file lacks.
        missing_optional_columns: Per omitted optional quantity or collection, the columns that the file lacks.
    """

    layout: Layout
    available_columns: Collection[str]
    model_schema: Schema | None = None
    formulas: dict[str, dict[str, Formula]] = field(default_factory=dict)
    custom_columns: list[Column] = field(default_factory=list)
    unspecified_transforms: set[str] = field(default_factory=set)
    missing_columns: list[str] = field(default_factory=list)
    missing_optional_columns: dict[str, list[str]] = field(default_factory=dict)

    @property
    def file_columns(self) -> list[str]:
        """The file columns that the formulas read."""
        return list_columns(*(formula for group in self.formulas.values() for formula in group.values()))

    @property
    def collection_names(self) -> list[str]:
        """The names of the collections that are read, in stored order."""
        return [name for name in self.indexed_collection_names if get_group_name("track", name) in self.formulas]

    @property
    def indexed_collection_names(self) -> list[str]:
        """The collection names by their value of `COLLECTION_INDEX`. A model's schema may have more than the file."""
        if self.model_schema:
            return [collection.name for collection in self.model_schema.collections]
        return [name for name in self.layout.collection_sections if get_group_name("track", name) in self.formulas]

    @property
    def schema(self) -> Schema:
        """The schema of the decoded jets. Nothing in it is inferred from values, so an unspecified parity is None."""
        label, sections = self.layout.label, self.layout.collection_sections
        return Schema(
            classes=tuple(label.members_by_class) if label else (UNLABELLED_CLASS,),
            jet_quantities=tuple(name for name in JET_QUANTITIES if f"jet_{name}" in self.formulas["jet"]),
            collections=tuple(
                standard.Collection(name, self._list_quantities(name), sections[name].max_count)
                for name in self.collection_names
            ),
            columns=tuple(self.custom_columns),
        )

    @property
    def schema_columns(self) -> list[str]:
        """The columns of the decoded jets."""
        names = {*JET_COLUMNS, *TRACK_COLUMNS, *(name for group in self.formulas.values() for name in group)}
        names.update(VERTEX_COLUMNS if "vertex" in self.formulas else ())
        names.update(TRUTH_VERTEX_COLUMNS if "truth_vertex" in self.formulas else ())
        names.update([COLLECTION_INDEX] if len(self.indexed_collection_names) > 1 else [])
        jet_columns = (*JET_COLUMNS, LABEL, *VERTEX_COLUMNS, *TRUTH_VERTEX_COLUMNS, JET_WEIGHT)
        track_columns = (*TRACK_COLUMNS, *ERROR_COLUMNS, TRUTH_TRACK_VERTEX, COLLECTION_INDEX)
        standard_columns = [name for name in (*jet_columns, *track_columns) if name in names]
        return standard_columns + [column.key for column in self.custom_columns]

    def get_track_formulas(self, collection: str) -> dict[str, Formula]:
        """Return the formulas of the items of `collection` by quantity, which is empty if it is not read."""
        return self.formulas.get(get_group_name("track", collection), {})

    def drops_neutrals(self, collection: str) -> bool:
        """Return whether a zero charge drops an item of `collection`."""
        tracks = self.layout.tracks
        return collection == TRACKS and tracks is not None and tracks.charge is not None and not tracks.keep_neutral

    def add_quantities(
        self, group: str, quantities: Mapping[str, Alternatives | None], *, is_optional: bool = False
    ) -> None:
        """Select a formula for each of `quantities`, and record the columns that the file lacks.

        Args:
            group: The key in `formulas`.
            quantities: The alternative formulas per quantity, or None for a quantity that the layout omits.
            is_optional: Whether the file may lack all of `quantities`. Lacking only some is always an error.
        """
        formulas = self.select_formulas(quantities)
        if is_optional and all(map(self.list_missing_columns, formulas.values())):
            self.missing_optional_columns |= dict.fromkeys(formulas, self.list_missing_columns(*formulas.values()))
        else:
            self.add_formulas(group, formulas)

    def add_formulas(self, group: str, formulas: Mapping[str, Formula]) -> None:
        """Add the required `formulas`, by quantity, to `group`."""
        if formulas:
            self.formulas.setdefault(group, {}).update(formulas)
        missing_columns = self.list_missing_columns(*formulas.values())
        self.missing_columns += [name for name in missing_columns if name not in self.missing_columns]

    def select_formulas(self, quantities: Mapping[str, Alternatives | None]) -> dict[str, Formula]:
        """Return the preferred formula of each of `quantities` that has alternatives."""
        return {
            name: self._select_formula(name, alternatives) for name, alternatives in quantities.items() if alternatives
        }

    def list_missing_columns(self, *formulas: Formula) -> list[str]:
        """Return the columns of `formulas` that the file lacks."""
        return [name for name in list_columns(*formulas) if name not in self.available_columns]

    def _list_quantities(self, collection: str) -> tuple[str, ...]:
        formulas = self.get_track_formulas(collection)
        # The paper's schema lists the errors whether or not a data set stores them.
        if collection == TRACKS and set(TRACK_COLUMNS) <= set(formulas) and ERROR_COLUMNS[0] not in self.schema_columns:
            return TRACK_QUANTITIES
        return tuple(name for name in TRACK_QUANTITIES if f"track_{name}" in formulas)

    def _select_formula(self, quantity: str, alternatives: Alternatives) -> Formula:
        try:
            formulas = [parse_formula(text, self.available_columns) for text in alternatives]
        except ValueError as error:
            raise UserError(f"in the layout {self.layout.name}, {error}.") from error
        if quantity == "keep":  # every condition is required, so that a misspelt column cannot disable a cut
            return join_conditions(formulas)
        formulas = [formula for formula in formulas if not self.list_missing_columns(formula)] or formulas[:1]
        return join_conditions(formulas) if quantity in ("valid", "measured") else formulas[0]


def resolve_layout(
    layout: Layout,
    available_columns: Collection[str],
    *,
    labels: bool = False,
    truth: bool = False,
    schema: Schema | None = None,
) -> ResolvedLayout:
    """Select the formulas of `layout` for one file. Missing columns are recorded in the result and raise no error.

    Args:
        layout: The layout to resolve.
        available_columns: The names of all columns in the file.
        labels: Whether to include what only training data has: the label, the jet selection, the weight, the targets
            and the references. Without it, the event number and the spectators are optional.
        truth: Whether to include the truth vertices.
        schema: A model's schema. Only its collections and features are included, and it determines their indices.

    Raises:
        UserError: If a formula is invalid, or if `labels` is set and `layout` has no label or an input equals one.
    """
    resolved = ResolvedLayout(layout, set(available_columns), schema)
    resolved.add_quantities("jet", {f"jet_{name}": getattr(layout.jets, name) for name in JET_QUANTITIES})
    _add_collections(resolved)
    _add_vertices(resolved)
    for owner, section in [("jets", layout.jets), *layout.collection_sections.items()]:
        if owner == "jets" or owner in resolved.collection_names:
            _add_custom_columns(resolved, owner, "feature", section.features)
            _add_custom_columns(resolved, owner, "target", section.targets if labels else {})
    _add_custom_columns(resolved, "spectators", "spectator", layout.spectators, is_optional=not labels)
    resolved.add_quantities("jet", {"event": layout.jets.event}, is_optional="event" in layout.optional or not labels)
    if truth:
        _add_truth(resolved, is_optional="truth" in layout.optional or not labels)
    if labels:
        _add_label(resolved)
        resolved.add_quantities("jet", {"keep": layout.jets.keep})
        resolved.add_quantities("jet", {JET_WEIGHT: layout.jets.weight}, is_optional="weight" in layout.optional)
        _add_references(resolved)
        _check_for_leaks(resolved)
    return resolved


def _add_collections(resolved: ResolvedLayout) -> None:
    names = list(resolved.layout.collection_sections)
    if resolved.model_schema:
        names = [name for name in names if name in resolved.indexed_collection_names]
    if not names:
        raise UserError(
            f"the layout {resolved.layout.name} has none of the model's collections "
            f"({', '.join(resolved.indexed_collection_names)}). Set a --layout that defines them."
        )
    for name in names:
        _add_collection(resolved, name, is_optional=resolved.layout.collection_sections[name].optional)
    if not resolved.collection_names:  # at least one collection is required
        _add_collection(resolved, names[0], is_optional=False)


def _add_collection(resolved: ResolvedLayout, name: str, *, is_optional: bool) -> None:
    section, association = resolved.layout.collection_sections[name], resolved.layout.get_association(name)
    quantities = {column: getattr(section, column.removeprefix("track_")) for column in TRACK_COLUMNS}
    errors = dict(zip(ERROR_COLUMNS, (section.d0_error, section.z0_error), strict=True))
    masks = {mask: getattr(section, mask) for mask in MASK_QUANTITIES}
    links = {key: getattr(association, key) for key in LINK_QUANTITIES} if association else {}
    has_optional_errors = "errors" in resolved.layout.optional
    required_features = {
        Column(name, key).key: feature.value for key, feature in section.features.items() if not feature.optional
    }
    required_quantities = quantities | masks | links | required_features | ({} if has_optional_errors else errors)
    missing_columns = resolved.list_missing_columns(*resolved.select_formulas(required_quantities).values())
    group = get_group_name("track", name)
    if is_optional and missing_columns:
        resolved.missing_optional_columns[group] = missing_columns
        return
    resolved.formulas[group] = {}
    resolved.add_quantities(group, quantities)
    resolved.add_quantities(group, errors, is_optional=has_optional_errors)
    resolved.add_quantities(group, masks)
    resolved.add_quantities(get_group_name("link", name), links)


def _add_custom_columns(
    resolved: ResolvedLayout, owner: str, role: Role, entries: Mapping[str, CustomColumn], *, is_optional: bool = False
) -> None:
    group = "jet" if owner in standard.JET_OWNERS else get_group_name("track", owner)
    model_keys = [column.key for column in resolved.model_schema.columns] if resolved.model_schema else None
    for name, entry in entries.items():
        column = _build_column(owner, name, role, entry)
        if role == "feature" and model_keys is not None and column.key not in model_keys:
            continue
        resolved.add_quantities(group, {column.key: entry.value}, is_optional=is_optional or entry.optional)
        if column.key in resolved.formulas[group]:
            resolved.custom_columns.append(column)
            if isinstance(entry, Target) and entry.transform is None and not entry.categories:
                resolved.unspecified_transforms.add(column.key)


def _build_column(owner: str, name: str, role: Role, entry: CustomColumn) -> Column:
    if not isinstance(entry, Target):
        return Column(owner, name, role)
    parity = PARITY_FACTORS.get(entry.parity or "") if isinstance(entry, Feature) else PARITY_FACTORS["even"]
    return Column(owner, name, role, tuple(entry.categories), entry.transform or "none", parity=parity)


def _add_label(resolved: ResolvedLayout) -> None:
    layout = resolved.layout
    if layout.label is None:
        if not any(not column.categories for column in resolved.schema.get_columns("target", "jets")):
            raise UserError(
                f"the layout {layout.name} has no `label` section, which training data requires. Add one, or a "
                "regression target under jets.targets."
            )
        resolved.add_formulas("jet", {LABEL: 0.0})
    elif layout.label.column:
        resolved.add_quantities("jet", {LABEL: layout.label.column})
    else:
        resolved.add_formulas("jet", {LABEL: 0.0})  # cleaning replaces it with the index of the true class
        for name in layout.label.classes:
            conditions: list[Formula] = [
                Operation(operator.gt, (formula, 0.0)) for formula in _parse_class_formulas(resolved, name)
            ]
            union = reduce(lambda left, right: Operation(np.logical_or, (left, right)), conditions)
            resolved.add_formulas("jet", {get_class_key(name): union})


def _parse_class_formulas(resolved: ResolvedLayout, class_name: str) -> list[Formula]:
    members = resolved.layout.label.classes[class_name] if resolved.layout.label else []
    return [resolved.select_formulas({LABEL: [member]})[LABEL] for member in members]


def _add_references(resolved: ResolvedLayout) -> None:
    classes = set(resolved.schema.classes)
    for name, reference in resolved.layout.references.items():
        scores = {"discriminant": reference.discriminant} if reference.discriminant else reference.class_scores
        entries = {f"{name}{KEY_SEPARATOR}{key}": CustomColumn(value=value) for key, value in scores.items()}
        missing_columns = resolved.list_missing_columns(*resolved.select_formulas(scores).values())
        # An inherited reference may name classes that the extending layout has replaced.
        if not reference.optional or (not missing_columns and set(reference.class_scores) <= classes):
            _add_custom_columns(resolved, "references", "reference", entries)


def _check_for_leaks(resolved: ResolvedLayout) -> None:
    """Raise `UserError` if a feature has the formula of the label or a target, or both read only one column."""
    formulas = {name: formula for group in resolved.formulas.values() for name, formula in group.items()}
    for description, truth_formula in _iter_truth_formulas(resolved, formulas):
        for column in resolved.custom_columns:
            formula = formulas[column.key]
            has_same_column = len(list_columns(formula)) == 1 and list_columns(formula) == list_columns(truth_formula)
            if column.role == "feature" and (formula == truth_formula or has_same_column):
                raise UserError(
                    f"in the layout {resolved.layout.name}, the feature {column.qualified_name} and {description} "
                    f"are the same quantity ({', '.join(list_columns(formula))}), so the model would receive the value "
                    "that it must predict. Remove the feature, or list it under spectators."
                )


def _iter_truth_formulas(resolved: ResolvedLayout, formulas: dict[str, Formula]) -> Iterator[tuple[str, Formula]]:
    label = resolved.layout.label
    if label and label.column:
        yield "label.column", formulas[LABEL]
    elif label:
        for name in label.classes:
            yield from ((f"label.classes.{name}", formula) for formula in _parse_class_formulas(resolved, name))
    if TRUTH_TRACK_VERTEX in formulas:
        yield "truth.track_vertex", formulas[TRUTH_TRACK_VERTEX]
    for column in resolved.schema.get_columns("target"):
        yield f"the target {column.name}", formulas[column.key]


def _add_vertices(resolved: ResolvedLayout) -> None:
    is_optional = "vertices" in resolved.layout.optional
    if vertices := resolved.layout.vertices:
        quantities = {"vertex_flight": vertices.flight, "tracks": vertices.tracks, "jet_index": vertices.jet_index}
        resolved.add_quantities("vertex", quantities, is_optional=is_optional)
        missing_columns = resolved.missing_optional_columns.get("vertex_flight", [])
        resolved.missing_optional_columns |= dict.fromkeys(VERTEX_COLUMNS, missing_columns)
    summary = _get_summary_quantities(VERTEX_COLUMNS, resolved.layout.vertex_summary)
    resolved.add_quantities("jet", summary, is_optional=is_optional)


def _add_truth(resolved: ResolvedLayout, *, is_optional: bool) -> None:
    truth = resolved.layout.truth
    summary = _get_summary_quantities(TRUTH_VERTEX_COLUMNS, truth.vertex_summary)
    resolved.add_quantities("jet", summary, is_optional=is_optional)
    group = get_group_name("track", next(iter(resolved.layout.collection_sections)))
    if group in resolved.formulas:
        resolved.add_quantities(group, {TRUTH_TRACK_VERTEX: truth.track_vertex}, is_optional=is_optional)
    if TRUTH_TRACK_VERTEX in resolved.formulas.get(group, {}):
        resolved.add_quantities("truth_vertex", {"truth_vertex_flight": truth.vertex_flight}, is_optional=is_optional)
    missing_by_quantity = resolved.missing_optional_columns
    if missing_columns := missing_by_quantity.get(TRUTH_TRACK_VERTEX) or missing_by_quantity.get("truth_vertex_flight"):
        resolved.missing_optional_columns = dict.fromkeys(TRUTH_VERTEX_COLUMNS, missing_columns) | missing_by_quantity


def _get_summary_quantities(names: tuple[str, ...], summary: VertexSummary | None) -> dict[str, Alternatives | None]:
    return dict(zip(names, (summary.count, summary.max_flight, summary.max_tracks), strict=True)) if summary else {}
