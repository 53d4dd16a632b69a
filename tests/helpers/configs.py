"""Write weaver and Salt configs, and read files with them."""

import numpy as np
from ruamel.yaml import YAML

from ectsearch.data.jets import Jets
from ectsearch.ingest.layout.spec import load_layout
from ectsearch.ingest.reading import open_jet_file


def write_yaml(path, content):
    YAML().dump(content, path)
    return path


def read_labelled_jets(path, layout_path):
    """Return the valid jets of `path` in file order, and their schema."""
    with open_jet_file(path, load_layout(layout_path, [path]), labels=True, truth=True) as file:
        chunks = [chunk.jets.take(np.flatnonzero(chunk.is_valid)) for chunk in file.iter_chunks()]
        return Jets.concatenate(chunks), file.resolved_layout.schema
