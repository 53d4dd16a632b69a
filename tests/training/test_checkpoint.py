"""Loading a checkpoint runs no code that the file specifies."""

import pytest

from ectsearch.errors import UserError
from ectsearch.training import checkpoint
from ectsearch.training.checkpoint import Checkpoint


class _FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_load_rejects_pickled_callables(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(checkpoint.serialize_state({"config": _FileCreatingPickle(tmp_path / "created")}))
    with pytest.raises(UserError, match="not an ectsearch checkpoint"):
        Checkpoint.load(path)
    assert not (tmp_path / "created").exists()


def test_load_does_not_import_custom_model_module(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(checkpoint.serialize_state({"config": {"model": "not_imported:Net"}}))
    with pytest.raises(UserError, match="--import not_imported"):
        Checkpoint.load(path)
