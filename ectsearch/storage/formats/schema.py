"""The schema record that migrations add to files whose format version has no schema."""

from ectsearch.storage.formats.base import Record

PAPER_SCHEMA_RECORD: Record = {
    "classes": ["b", "c", "light"],
    "jet_quantities": ["pt", "eta", "phi", "mass"],
    "collections": [
        {
            "name": "tracks",
            "quantities": ["pt", "eta", "phi", "charge", "d0", "z0", "d0_error", "z0_error"],
            "max_count": None,
        }
    ],
    "columns": [],
}
