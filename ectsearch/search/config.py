"""Validates a command's options and resolves them to a `SearchConfig`, before Ray starts."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Literal

from ectsearch.data.dataset import SAMPLE_DIRECTORY, DataSet
from ectsearch.data.tasks import get_task
from ectsearch.errors import UserError
from ectsearch.evaluation.objective import resolve_objective
from ectsearch.models.registry import get_model_spec
from ectsearch.options import TuneOptions
from ectsearch.runs.directory import locate_run
from ectsearch.runs.run import TRUTH_WARNING, ExplicitOptions, SearchConfig
from ectsearch.search.settings import get_recipe_settings, validate_setting
from ectsearch.search.space import (
    Space,
    check_requirements,
    check_space,
    get_default_space_path,
    get_space_origin,
    limit_neighbour_count,
    list_input_variants,
    read_space,
)
from ectsearch.storage.disk_space import describe_full_temporary_directory
from ectsearch.training.recipes import get_recipe

DEFAULT_SEARCH_EPOCH_COUNT = 6

logger = logging.getLogger(__name__)


def build_search_config(kind: Literal["tune", "train"], options: TuneOptions, dataset: DataSet) -> SearchConfig:
    """Resolve the `options` of the command `kind` on `dataset`, with this release's defaults.

    A resumed run keeps its original defaults instead: see `ectsearch.runs.directory.locate_run`.

    Raises:
        UserError: If an option is invalid, or `dataset` does not support it.
    """
    model = options.model
    if message := describe_full_temporary_directory():
        raise UserError(message)
    get_model_spec(model)
    task = get_task(options.task, dataset.schema)
    task.check_dataset(dataset)
    objective = resolve_objective(options.objective, task, dataset)
    _check_option_ranges(options)

    fixed_settings = {
        name: validate_setting(name, value, model, task.name, dataset, "--set")
        for name, value in (options.settings or {}).items()
    }
    explicit_names = {*fixed_settings}
    space: Space = {}
    explicit_space, origin = None, "--set"
    if kind == "tune":
        space_path = get_default_space_path(model) if options.space is None else Path(options.space)
        space, space_settings = read_space(space_path, model, task.name, dataset)
        space = {name: entry for name, entry in space.items() if name not in fixed_settings}
        fixed_settings, origin = space_settings | fixed_settings, get_space_origin(space_path, model)
        if options.space is not None:
            explicit_names, explicit_space = {*fixed_settings}, space
    variants = list_input_variants(space, fixed_settings, task.name, dataset.schema)
    settings = get_recipe_settings(options.recipe, model, task.name, dataset, options.truth_vertices, variants)
    if kind == "tune":
        space, max_k = limit_neighbour_count(space, settings | fixed_settings, dataset)
        if "k" in space:
            settings["k"] = min(settings["k"], max_k)
    if options.truth_vertices:
        if "vertices" in {*fixed_settings, *space}:
            raise UserError("--truth-vertices determines the setting `vertices`. Pass only one of the two.")
        explicit_names.add("vertices")

    config = SearchConfig(
        kind=kind,
        model=model,
        task=options.task,
        data_fingerprint=dataset.fingerprint,
        recipe=options.recipe,
        settings=settings | fixed_settings,
        space=space,
        seed=options.seed,
        max_epochs=options.max_epochs or _get_default_max_epochs(kind, options, dataset),
        objective=objective,
        pareto=options.pareto,
        latency=options.latency,
        max_latency_us=options.max_latency_us,
        explicit=ExplicitOptions(sorted(explicit_names), explicit_space, options.max_epochs is not None),
        schema=dataset.schema,
    )
    try:
        check_space(config, origin)
    except UserError:
        # A new default may conflict with an explicit value, for example heads with width. That must not prevent
        # resuming a run that keeps its original default.
        if not _resumes_stored_run(config, dataset, options):
            raise
    check_requirements(config, variants, {*fixed_settings, *space})
    _log_input_notes(config, dataset)
    return config


def _check_option_ranges(options: TuneOptions) -> None:
    if options.max_epochs is not None and options.max_epochs < 1:
        raise UserError(f"--max-epochs must be at least 1, not {options.max_epochs}.")
    if not 0 <= options.seed < 2**31:
        raise UserError(f"--seed must be from 0 to 2³¹ - 1, not {options.seed}.")
    if options.max_latency_us is not None and not 0 < options.max_latency_us < math.inf:
        raise UserError(f"--max-latency-us must be above 0, not {options.max_latency_us}.")
    if options.latency not in ("batch", "single"):
        raise UserError(f"Unknown latency {options.latency!r}. Use batch or single.")


def _get_default_max_epochs(kind: Literal["tune", "train"], options: TuneOptions, dataset: DataSet) -> int:
    if kind == "tune":
        return DEFAULT_SEARCH_EPOCH_COUNT
    return get_recipe(options.recipe, options.model, options.task, dataset.schema).max_epochs


def _resumes_stored_run(config: SearchConfig, dataset: DataSet, options: TuneOptions) -> bool:
    with suppress(UserError):
        return locate_run(config, dataset, options.out).run is not None
    return False


def _log_input_notes(config: SearchConfig, dataset: DataSet) -> None:
    if dataset.path == SAMPLE_DIRECTORY.resolve():
        logger.info("No --data given: using the bundled sample of simulated top-pair jets.")
    if not config.settings["track_errors"] and dataset.schema.has_quantities("d0"):
        logger.info(
            "Training without track errors: significances are omitted, and vertexing assumes a nominal resolution."
        )
    if config.uses_truth:
        logger.warning(TRUTH_WARNING)
