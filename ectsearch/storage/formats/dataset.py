"""The format of a data set's `manifest.json`."""

from ectsearch.storage.formats.base import Format, Record, RecordSchema
from ectsearch.storage.formats.schema import PAPER_SCHEMA_RECORD

MANIFEST_SCHEMA = RecordSchema(
    "manifest",
    {
        "fingerprint": str,
        "columns": list,
        "splits": dict,
        "most_tracks": int,
        "spectra": dict,
        "origin": dict,
        "schema": dict,
    },
    field_names={"most_tracks": "max_track_count"},
)
SHARD_SCHEMA = RecordSchema(
    "shard",
    {"file": str, "tracks": int, "flavours": list, "digest": str | None},
    field_names={"file": "file_name", "tracks": "track_count", "flavours": "flavour_counts"},
)


def _migrate_manifest_from_v1(manifest: Record) -> Record:
    """Version 2 added a digest to each shard. The Parquet files are not migrated: see `DataSet.format_version`."""
    splits = {split: [{"digest": None} | shard for shard in shards] for split, shards in manifest["splits"].items()}
    return manifest | {"splits": splits}


def _migrate_manifest_from_v2(manifest: Record) -> Record:
    """Version 3 added the schema."""
    return manifest | {"schema": PAPER_SCHEMA_RECORD}


MANIFEST_FORMAT = Format("data set", [_migrate_manifest_from_v1, _migrate_manifest_from_v2])
