"""Builds validated search configs without starting Ray."""

from ectsearch.data.dataset import DataSet
from ectsearch.options import TuneOptions
from ectsearch.search.config import build_search_config

SAMPLE_DATASET = DataSet.open()


def build_config(tmp_path, space=None, kind="tune", model="ect", dataset=SAMPLE_DATASET, **options):
    """Return a `SearchConfig`. `space` is the content of a space file, which is written into `tmp_path`."""
    if space is not None:
        options["space"] = tmp_path / "space.yaml"
        options["space"].write_bytes(space if isinstance(space, bytes) else space.encode())
    return build_search_config(kind, TuneOptions(model, **options), dataset)
