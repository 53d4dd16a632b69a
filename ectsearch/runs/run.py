"""A run's config and files. A run opens without Ray, Optuna or MLflow, including while its search is running."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from ectsearch.data.schema import PAPER_SCHEMA, Schema, deserialize_schema
from ectsearch.errors import UserError
from ectsearch.runs.trials import Trial, TrialTable, get_best_trials
from ectsearch.storage.atomic import write_json
from ectsearch.storage.formats.base import parse_json_object, translate_format_errors
from ectsearch.storage.formats.run import (
    CONFIG_SCHEMA,
    EXPLICIT_OPTIONS_SCHEMA,
    RUN_FORMAT,
    RUN_SCHEMA,
    SELECTION_FORMAT,
    TRIAL_FORMAT,
    TRIAL_SCHEMA,
    validate_selection,
)
from ectsearch.storage.paths import raise_if_unreachable, resolve_path

if TYPE_CHECKING:
    import torch

    from ectsearch.data.dataset import DataSet
    from ectsearch.training.checkpoint import Checkpoint

RUN_FILE_NAME = "run.json"
TRUTH_WARNING = "TRUTH VERTICES: this model reads generator truth, which real data does not have"
_REBUILD_HINT = "Repeat the run's `tune` or `train` command, which rebuilds it from the journal."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExplicitOptions:
    """The values of a `SearchConfig` that the user specified. All others are defaults, which a release may change.

    Attributes:
        setting_names: The sorted names of the settings that `--set`, `--space` or `--truth-vertices` fixed.
        space: The searched entries of the `--space` file, before `k` is limited. None for the default space.
        has_max_epochs: Whether `--max-epochs` was given.
    """

    setting_names: list[str]
    space: dict[str, Any] | None
    has_max_epochs: bool


@dataclass(frozen=True)
class SearchConfig:
    """The resolved options that determine a run's results.

    Attributes:
        kind: The command that creates the run.
        model: A built-in model's name, or `module:Class`.
        task: The name of the main task.
        data_fingerprint: The data set's fingerprint.
        recipe: The name of the recipe that supplies the default settings.
        settings: The value of every setting. A trial's `params` override them.
        space: The list of choices or the range of each searched setting.
        seed: The seed of the sampler and of each trial.
        max_epochs: The maximum number of epochs per trial.
        objective: The name of the validation metric to maximise.
        pareto: Whether latency is a second objective.
        latency: Whether latency is measured on a batch or on a single jet.
        max_latency_us: The latency budget per jet in microseconds, if any.
        explicit: The values that the user specified. None if the run was created in format 1.
        schema: The data set's schema.
    """

    kind: Literal["tune", "train"]
    model: str
    task: str
    data_fingerprint: str
    recipe: str
    settings: dict[str, Any]
    space: dict[str, Any]
    seed: int
    max_epochs: int
    objective: str = "auc"
    pareto: bool = False
    latency: Literal["batch", "single"] = "batch"
    max_latency_us: float | None = None
    explicit: ExplicitOptions | None = None
    schema: Schema = PAPER_SCHEMA

    @property
    def uses_truth(self) -> bool:
        """Whether generator vertices are an input."""
        return bool(self.settings["vertices"] == "truth")

    @property
    def explicit_names(self) -> frozenset[str]:
        """The names of the settings that the user fixed, including those fixed to their default values."""
        return frozenset(self.explicit.setting_names if self.explicit else ())

    def serialize(self) -> dict[str, Any]:
        """Return the value of the key `config` in `run.json`."""
        explicit = self.explicit and EXPLICIT_OPTIONS_SCHEMA.serialize(vars(self.explicit))
        return CONFIG_SCHEMA.serialize(vars(self) | {"explicit": explicit, "schema": self.schema.to_record()})

    @staticmethod
    def deserialize(content: Any) -> SearchConfig:
        """Return the config whose stored form is `content`, or raise `FormatError`."""
        fields = CONFIG_SCHEMA.deserialize(content)
        if fields["explicit"] is not None:
            fields["explicit"] = ExplicitOptions(**EXPLICIT_OPTIONS_SCHEMA.deserialize(fields["explicit"]))
        fields["schema"] = deserialize_schema(fields["schema"])
        return SearchConfig(**fields)


def _read_trial(path: Path) -> Trial:
    with translate_format_errors(path, _REBUILD_HINT):
        return Trial(**TRIAL_SCHEMA.deserialize(TRIAL_FORMAT.upgrade(parse_json_object(path.read_bytes()), path)))


@dataclass(frozen=True)
class Run:
    """The output directory of one `tune` or `train` command.

    Attributes:
        path: The run's directory, local or on S3.
        id: A unique identifier, which is kept when the directory is moved.
        config: The options that determine the run's results.
        data_path: The data set's directory, or None for the bundled sample.
        provenance: The creation time, the platform and the package versions.
    """

    path: Path
    id: str
    config: SearchConfig
    data_path: str | None
    provenance: dict[str, str]

    @staticmethod
    def open(path: Path) -> Run:
        """Open the run at `path`. Raise `UserError` if its `run.json` is missing, damaged or too new."""
        path = resolve_path(path)
        try:
            data = (path / RUN_FILE_NAME).read_bytes()
        except OSError as error:
            raise_if_unreachable(path, error)
            raise UserError(
                f"{path} is not a run: it has no readable {RUN_FILE_NAME}. "
                "Pass the --out directory of `tune` or `train`."
            ) from error
        with translate_format_errors(
            path / RUN_FILE_NAME, "Restore it from a backup, or train again with another --out."
        ):
            fields = RUN_SCHEMA.deserialize(RUN_FORMAT.upgrade(parse_json_object(data), path))
            return Run(path=path, config=SearchConfig.deserialize(fields.pop("config")), **fields)

    def write_run_file(self) -> None:
        """Write `run.json` atomically, in the current format."""
        content = RUN_SCHEMA.serialize(vars(self) | {"config": self.config.serialize()})
        write_json(self.path / RUN_FILE_NAME, RUN_FORMAT.add_version(content))

    def get_trial_directory(self, trial: Trial) -> Path:
        """Return the directory that contains the files of `trial`."""
        return self.path / trial.table / f"{trial.id:04d}"

    def get_model_path(self, trial: Trial) -> Path:
        """Return the path of the checkpoint of the best epoch of `trial`."""
        return self.get_trial_directory(trial) / "model.pt"

    def get_state_path(self, trial: Trial) -> Path:
        """Return the path of the trainer state from which a running `trial` resumes."""
        return self.get_trial_directory(trial) / "state.pt"

    @property
    def used_jets_path(self) -> Path:
        """The file with the identity keys of the training and validation jets."""
        return self.path / "used_jets.parquet"

    @property
    def selection_path(self) -> Path:
        """The file that stores `selection`."""
        return self.path / "winner.json"

    @property
    def selection(self) -> dict[str, Any]:
        """The result of a finished search, or an empty dictionary before that.

        `table` and `id` identify the winner, `trials` is the number of trials, `finalists` lists the ids of the
        finalists, and `test` contains the winner's test metrics.
        """
        path = self.selection_path
        if not path.exists():
            return {}
        with translate_format_errors(path, _REBUILD_HINT):
            selection = SELECTION_FORMAT.upgrade(parse_json_object(path.read_bytes()), path)
            validate_selection(selection)
        return selection

    def write_selection(self, selection: dict[str, Any]) -> None:
        """Write `selection` atomically, which marks the search as finished."""
        write_json(self.selection_path, SELECTION_FORMAT.add_version(selection))

    def write_trial(self, trial: Trial) -> None:
        """Write the `trial.json` of `trial` atomically."""
        content = TRIAL_FORMAT.add_version(TRIAL_SCHEMA.serialize(vars(trial)))
        write_json(self.get_trial_directory(trial) / "trial.json", content)

    def update_mlflow_ids(self, trials: list[Trial]) -> None:
        """Rewrite those of `trials` whose MLflow run was created after their `trial.json` was written."""
        stored_trials = (*self.read_trials(), *self.read_trials("finalists"))
        stored_ids = {(trial.table, trial.id): trial.mlflow_run_id for trial in stored_trials}
        for trial in trials:
            if trial.mlflow_run_id != stored_ids.get((trial.table, trial.id)):
                self.write_trial(trial)

    def read_trials(self, table: TrialTable = "trials") -> list[Trial]:
        """Read the trials of `table`, in the order of their ids."""
        return sorted(map(_read_trial, (self.path / table).glob("*/trial.json")), key=lambda trial: trial.id)

    def remove_damaged_files(self) -> None:
        """Delete each unreadable `trial.json` and `winner.json`, so that the driver rebuilds it from the journal."""
        for table in get_args(TrialTable):
            for path in list((self.path / table).glob("*/trial.json")):
                try:
                    _read_trial(path)
                except UserError:
                    path.unlink()
        try:
            _ = self.selection
        except UserError:
            self.selection_path.unlink()

    def read_finalists(self) -> list[Trial]:
        """Read the finalists among which the winner was selected."""
        finalist_ids = self.selection.get("finalists", [])
        return [trial for trial in self.read_trials("finalists") if trial.id in finalist_ids]

    def winner(self) -> Trial:
        """Return the trial selected on the validation split, or the best trial so far if the search has not finished.

        Raises:
            UserError: If no trial has finished, or the winner's directory was deleted.
        """
        if selection := self.selection:
            for trial in self.read_trials(selection["table"]):
                if trial.id == selection["id"]:
                    return trial
            raise UserError(
                f"The winner's directory, {selection['table']}/{selection['id']:04d}, is missing from {self.path}. "
                "Restore it from a backup."
            )
        trials = self.read_trials()
        if best_trials := get_best_trials(trials):
            return best_trials[0]
        reason = next((f" ({trial.name}: {trial.reason})" for trial in reversed(trials) if trial.reason), "")
        raise UserError(f"{self.path} has no finished model{reason}. See `ectsearch trials`.")

    def get_trial(self, trial_id: int | None) -> Trial:
        """Return the trial `trial_id`, or the winner if it is None. Raise `UserError` if the trial has no model."""
        if trial_id is None:
            return self.winner()
        trials = {
            trial.id: trial
            for trial in self.read_trials()
            if trial.is_selectable and self.get_model_path(trial).exists()
        }
        if trial_id not in trials:
            raise UserError(f"{self.path} keeps no model of trial {trial_id}. Set --trial to one of {list(trials)}.")
        return trials[trial_id]

    def get_trial_settings(self, trial: Trial) -> dict[str, Any]:
        """Return all settings of `trial`, fixed and searched."""
        return self.config.settings | trial.params

    def load_checkpoint(self, trial: Trial | None = None, device: torch.device | str = "cpu") -> Checkpoint:
        """Load the checkpoint of `trial` (default: the winner), with its model on `device`."""
        # torch and pyarrow are imported lazily, so that `ectsearch trials` starts quickly.
        from ectsearch.data.loader import JetLoader
        from ectsearch.data.training_inputs import describe_inputs
        from ectsearch.training.checkpoint import Checkpoint

        checkpoint = Checkpoint.load(self.get_model_path(trial or self.winner()), device)
        if checkpoint.inputs is None:  # checkpoint format 1
            try:
                loader = JetLoader.from_disk(self.open_dataset(), checkpoint.task)
                checkpoint = replace(checkpoint, inputs=describe_inputs(loader))
            except UserError:
                logger.warning(
                    "%s stores no layout, and its data set is unavailable, so new inputs are neither checked nor "
                    "selected as in training. If its layout has a track selection, pass that file as --layout.",
                    self.path,
                )
        return checkpoint

    def open_dataset(self, path: Path | None = None) -> DataSet:
        """Open the data set at `path`, or the run's training data set if `path` is None.

        Raises:
            UserError: If the training data set was moved or replaced.
        """
        from ectsearch.data.dataset import DataSet

        if path is not None:
            return DataSet.open(path)
        if self.data_path and not resolve_path(Path(self.data_path)).exists():
            raise UserError(
                f"{self.path} was trained on {self.data_path}, which no longer exists. Pass its new path as --data."
            )
        dataset = DataSet.open(Path(self.data_path) if self.data_path else None)
        if dataset.fingerprint != self.config.data_fingerprint:
            raise UserError(f"{dataset.path} has changed since {self.path} was trained. Pass a data set as --data.")
        return dataset
