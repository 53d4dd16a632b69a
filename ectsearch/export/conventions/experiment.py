"""The base class of the experiments' conventions.

Standard variables are converted to schema columns with the formulas and units of the experiment's built-in layout, so
a graph interprets them exactly as `prepare` and `predict` do.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ectsearch.data.schema import ERROR_COLUMNS, JET_COLUMNS, TRACK_COLUMNS
from ectsearch.errors import UserError
from ectsearch.export.conventions.base import Convention
from ectsearch.ingest.decoding.units import convert_to_schema_units
from ectsearch.ingest.layout.formulas import Formula
from ectsearch.ingest.layout.resolution import resolve_layout
from ectsearch.ingest.layout.spec import Layout, load_built_in_layout


class ExperimentConvention(Convention):
    """A convention whose standard variables and units are those of the built-in layout `layout_name`."""

    layout_name: ClassVar[str]

    def get_standard_formulas(self) -> dict[str, Formula]:
        variables = (*self.available_jet_variables, *self.available_item_variables)
        resolved_layout = resolve_layout(load_built_in_layout(self.layout_name), variables)
        formulas = resolved_layout.formulas["jet"] | resolved_layout.formulas["track"]
        return {column: formulas[column] for column in (*JET_COLUMNS, *TRACK_COLUMNS, *ERROR_COLUMNS)}

    def get_unit_scale(self, column: str) -> float:
        units = load_built_in_layout(self.layout_name).units
        return float(convert_to_schema_units(column, np.ones(1, np.float32), units)[0])

    def check_feature_names(self, layouts: Sequence[Layout]) -> None:
        # The experiment's software fills variables by name, so it gives both entries the same value.
        for group in self.input_groups:
            names, standard_count = self.list_variable_names(group), len(group.standard_variables)
            for feature, name in zip(group.features, names[standard_count:], strict=True):
                if name in names[:standard_count] and not all(
                    _reads_column(layout, group.collection, feature.name, name) for layout in layouts
                ):
                    raise UserError(
                        f"The feature {feature.qualified_name} has the name of a standard variable of --for "
                        f"{self.name}, but another formula. Use --for generic, or rename the feature in the layout."
                    )


def _reads_column(layout: Layout, collection: str | None, feature_name: str, column_name: str) -> bool:
    """Return whether `layout` defines a feature of `collection`, or of the jet, as the file column `column_name`."""
    section = layout.collection_sections.get(collection) if collection else layout.jets
    if section is None or feature_name not in section.features:
        return True  # a layout that reads prepared shards has no formulas of its own
    return any(
        str(text) in (column_name, f"{collection or 'jets'}.{column_name}")
        for text in section.features[feature_name].value
    )
