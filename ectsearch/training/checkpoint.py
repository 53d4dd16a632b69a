"""Checkpoints and trainer states: files of tensors and plain values. Loading one never executes code from it."""

import io
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import Task, get_task
from ectsearch.data.training_inputs import TrainingInputs, describe_inputs
from ectsearch.errors import UserError
from ectsearch.models.registry import deserialize_model_config, get_user_module, serialize_model_config
from ectsearch.models.tagger import Tagger
from ectsearch.storage.formats.base import VERSION_KEY, translate_format_errors
from ectsearch.storage.formats.checkpoint import (
    CHECKPOINT_FORMAT,
    CHECKPOINT_SCHEMA,
    TRAINER_STATE_FORMAT,
    TRAINING_INPUTS_SCHEMA,
)

_RESTORE_HINT = "Restore it from a backup, or train again."


def _save_tensors(content: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def _load_tensors(data: bytes, origin: str) -> dict[str, Any]:
    message = f"{origin} is damaged, or is not an ectsearch checkpoint. {_RESTORE_HINT}"
    try:
        content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError, ValueError, IndexError) as error:
        raise UserError(message) from error
    if not isinstance(content, dict) or VERSION_KEY not in content:
        raise UserError(message)
    return content


def serialize_state(content: dict[str, Any]) -> bytes:
    """Return the stored form of the trainer state `content`."""
    return _save_tensors(TRAINER_STATE_FORMAT.add_version(content))


def deserialize_state(data: bytes, origin: str) -> dict[str, Any]:
    """Return the trainer state in `data`, migrated to the current format. Error messages name it as `origin`."""
    state = _load_tensors(data, origin)
    if state[VERSION_KEY] in range(1, TRAINER_STATE_FORMAT.version):
        # Migrations need the model's name, which only the nested checkpoint contains.
        state["model"] = _load_tensors(state["best_model"].numpy().tobytes(), origin)["config"]["model"]
    with translate_format_errors(origin, _RESTORE_HINT):
        return TRAINER_STATE_FORMAT.upgrade(state, origin)


@dataclass(frozen=True)
class Checkpoint:
    """A trained model with the metadata that is needed to apply it.

    Attributes:
        model: The model, including its input normalisation.
        task: The classes that the model predicts.
        inputs: The layouts and statistics of the training inputs. None in format 1.
    """

    model: Tagger
    task: Task
    inputs: TrainingInputs | None = None

    def to_bytes(self) -> bytes:
        """Return the content of a `model.pt` file."""
        content = {
            "config": serialize_model_config(self.model.config),
            "task": self.task.name,
            "weights": self.model.state_dict(),
            "inputs": self.inputs and TRAINING_INPUTS_SCHEMA.serialize(vars(self.inputs)),
        }
        return _save_tensors(CHECKPOINT_FORMAT.add_version(CHECKPOINT_SCHEMA.serialize(content)))

    @staticmethod
    def load(path: Path, device: torch.device | str = "cpu") -> "Checkpoint":
        """Load the checkpoint at `path`, with its model on `device` and in evaluation mode.

        Raises:
            UserError: If the file is unreadable, damaged or too new, or names a module that has not been imported.
        """
        try:
            data = path.read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        with translate_format_errors(path, _RESTORE_HINT):
            content = CHECKPOINT_FORMAT.upgrade(_load_tensors(data, str(path)), path)
            _check_module_imported(content.get("config", {}).get("model", "ect"), path)
            fields = CHECKPOINT_SCHEMA.deserialize(content)
            inputs = fields["inputs"] and TrainingInputs(**TRAINING_INPUTS_SCHEMA.deserialize(fields["inputs"]))
        with torch.random.fork_rng(devices=[]):  # the initial weights are drawn from the caller's global generator
            model = Tagger(deserialize_model_config(fields["config"]))
        model.load_state_dict(fields["weights"])
        return Checkpoint(model.to(device).eval(), get_task(fields["task"], model.config.schema), inputs)


def _check_module_imported(model_name: str, path: Path) -> None:
    """Raise `UserError` unless the module of `model_name` is imported. The file `path` must not trigger an import."""
    if (module := get_user_module(model_name)) and module not in sys.modules:
        raise UserError(
            f"{path} contains the custom model {model_name}. If you trust its module, import it first: "
            f"`ectsearch --import {module} ...`."
        )


def serialize_model(model: Tagger, loader: JetLoader) -> bytes:
    """Return the checkpoint of a `model` that was trained on the jets of `loader`."""
    return Checkpoint(model, loader.task, describe_inputs(loader)).to_bytes()
