"""Translate a Salt config."""

import ast
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasPath, BaseModel, BeforeValidator, ConfigDict, Field

from ectsearch.ingest.layout.formulas import quote_column
from ectsearch.ingest.translation.draft import TRACKS, Draft, TranslationError, set_label
from ectsearch.ingest.translation.quantities import InputCollection, add_quantities

MODEL_KEYS = ("model", "model", "init_args")
# The keys of `data` that concern only how Salt finds, loads and normalises the data.
TRAINING_KEYS = re.compile(
    r"(train|val|test)_(file|vds_path)|num_(train|val|test|workers)|(norm|class)_dict|batch_size|move_files_temp"
    r"|test_suff|pin_memory|persistent_workers|prefetch_factor|multiprocessing_context|config_s3|edge_constructors"
    r"|non_finite_to_num|ignore_finite_checks|recover_malformed|transforms|labels"
)
# Alternative names of the jet's pT, η, φ and mass.
JET_FIELDS = (
    ("pt", "eta", "phi", "mass"),
    ("pt_btagJes", "eta_btagJes", "phi", "mass"),
    ("jet_pt", "jet_eta", "jet_phi", "jet_mass"),
)
DEFAULT_CLASS_COUNTS = {"ftagTruthOriginLabel": 8, "ftagTruthTypeLabel": 6, "ftagTruthSourceLabel": 7}
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or [])]


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, defer_build=True)


class _TaskArguments(_Section):
    name: str
    input_name: str
    label: str | None = None
    label_map: dict[int, int] | None = None
    class_names: Names = []
    sample_weight: str | None = None
    targets: Names = []
    target_denominators: Names = []
    output_size: Annotated[int, Field(le=1000)] | None = Field(
        None, validation_alias=AliasPath("dense_config", "output_size")
    )


class _Task(_Section):
    class_path: str
    init_args: _TaskArguments


class _Embedding(_Section):
    input_name: str


class _Data(_Section):
    variables: dict[str, Names]
    global_object: str = "jets"
    input_map: dict[str, str] | None = None
    num_inputs: dict[str, int] | None = None
    selections: dict[str, list[str | list[Any]]] | None = None

    def get_dataset(self, input_name: str) -> str:
        """Return the name of the HDF5 dataset of `input_name`."""
        return (self.input_map or {}).get(input_name, input_name)

    def get_column(self, input_name: str, field_name: str) -> str:
        """Return the formula that refers to the field `field_name` of `input_name`."""
        return quote_column(f"{self.get_prefix(input_name)}{field_name}")

    def get_prefix(self, input_name: str) -> str:
        """Return the text that precedes a field's name in the column names of `input_name`."""
        return self.get_dataset(input_name).strip("/").replace("/", ".") + "."


class SaltConfig(_Section):
    """The keys of a Salt config that determine the jets, inputs and labels."""

    data: _Data
    tasks: list[_Task] = Field([], validation_alias=AliasPath(*MODEL_KEYS, "tasks", "init_args", "modules"))
    embeddings: list[_Embedding] = Field([], validation_alias=AliasPath(*MODEL_KEYS, "init_nets"))


def translate_salt_config(config: SaltConfig, draft: Draft, input_files: Sequence[Path]) -> None:
    """Add the layout that is equivalent to `config` to `draft`. `input_files` may store the class names."""
    data = config.data
    settings = {key: value for key, value in (data.model_extra or {}).items() if value}
    if isinstance(labeller := settings.get("labeller_config"), dict) and not labeller.get("use_labeller"):
        del settings["labeller_config"]
    unused_keys = [f"data.{key}" for key in settings if TRAINING_KEYS.fullmatch(key)]
    draft.notes.append(
        f"These concern only Salt's training, and are not used: {', '.join([*unused_keys, 'trainer'])}, and in model "
        "the networks, the optimiser, and the tasks' losses, weights and scaling."
    )
    for key in settings:
        if not TRAINING_KEYS.fullmatch(key):
            draft.errors[f"data.{key}"] = "a layout has no equivalent of this key"
    collections = _translate_inputs(config, draft)
    jet_variables = [*data.variables.get(data.global_object, ()), *data.variables.get("global", ())]
    jet_features = {name: data.get_column(data.global_object, name) for name in jet_variables}
    jets = [
        {
            f"jet_{quantity}": data.get_column(data.global_object, name)
            for quantity, name in zip(JET_FIELDS[0], names, strict=True)
        }
        for names in [names for names in JET_FIELDS if names[0] in jet_variables][:1] or JET_FIELDS
    ]
    add_quantities(draft, jets, jet_features, list(collections.values()))
    draft.content["jets"]["event"] = [data.get_column(data.global_object, name) for name in ("eventNumber", "event")]
    draft.content["optional"] = ["event"]
    sections = {name: collection.section for name, collection in collections.items()}
    _translate_tasks(config, draft, sections | {data.global_object: draft.content["jets"]}, input_files)


def _translate_inputs(config: SaltConfig, draft: Draft) -> dict[str, InputCollection]:
    """Return the collections by input name, and add their sections to `draft`."""
    data = config.data
    special_names = (data.global_object, "global", "parameters", "EDGE")
    names = [name for name in data.variables if name not in special_names and not name.startswith("_")]
    embedded_names = [embedding.input_name for embedding in config.embeddings] or names
    if unused_names := [name for name in names if name not in embedded_names]:
        draft.notes.append(f"These inputs are not read, because init_nets omits them: {', '.join(unused_names)}.")
    # Truth vertices belong to the first collection.
    vertex_inputs = [task.init_args.input_name for task in config.tasks if task.class_path.endswith("VertexingTask")]
    names = [name for name in names if name in embedded_names]
    names.sort(key=lambda name: (name not in vertex_inputs, name != TRACKS))
    if not names and not draft.get_override(TRACKS):
        draft.errors["data.variables"] = (
            f"it has no input besides {data.global_object}, and a layout needs a collection"
        )
    collections = {}
    for index, name in enumerate(names):
        keys, section = draft.add_collection(name, is_first=index == 0)
        section["valid"] = [data.get_column(name, "valid"), 1]
        if cuts := (data.selections or {}).get(name):
            with draft.collect_error(f"data.selections.{name}"):
                section["keep"] = [_translate_cut(cut, data, name) for cut in cuts]
        if max_count := (data.num_inputs or {}).get(name):
            section["max_count"] = max_count
            draft.notes.append(
                f"data.num_inputs.{name} keeps the {max_count} items of highest pT, instead of the first."
            )
        features = {variable: data.get_column(name, variable) for variable in data.variables[name]}
        prefix = data.get_prefix(name)
        collections[name] = InputCollection(keys, section, features, [prefix + name for name in features], prefix)
    for name in data.selections or ():
        if name not in names and name not in unused_names:
            draft.errors[f"data.selections.{name}"] = f"{name} is not a collection in data.variables"
    return collections


def _translate_cut(cut: str | list[Any], data: _Data, input_name: str) -> str:
    """Return the formula for `cut`, which has a variable, an operator and a value."""
    parts = cut.split(maxsplit=2) if isinstance(cut, str) else list(map(str, cut))
    error = TranslationError(f"the cut {cut!r} is not a variable, an operator and a value, as in 'd0 < 3.5'")
    if len(parts) != 3:
        raise error
    name, operator, text = parts
    column = data.get_column(input_name, name)
    if name == "NSHARED":
        pixel_hits, strip_hits = (data.get_column(input_name, f"numberOf{part}SharedHits") for part in ("Pixel", "SCT"))
        column = f"({pixel_hits} + {strip_hits} / 2)"
    if modulo := re.fullmatch(r"%(\d+)(.+)", operator):
        column, operator = f"{column} % {modulo[1]}", modulo[2]
    if text.lower() == "nan" and operator in ("==", "!="):
        return f"{'not ' if operator == '!=' else ''}isnan({column})"
    try:
        value = ast.literal_eval(text.lower().replace("inf", "1e999"))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as cause:
        raise error from cause
    values = value if isinstance(value, list | tuple) and operator not in COMPARISONS else [value]
    if not values or not all(isinstance(item, int | float) for item in values):
        raise error
    numbers = [ast.unparse(ast.Constant(item + 0)) for item in values]  # converts booleans and infinities
    if operator in COMPARISONS:
        return f"{column} {operator} {numbers[0]}"
    if operator not in ("in", "notin"):
        raise error
    membership = " or ".join(f"{column} == {number}" for number in numbers)
    return membership if operator == "in" else f"not ({membership})"


def _translate_tasks(
    config: SaltConfig, draft: Draft, sections: dict[str, dict[str, Any]], input_files: Sequence[Path]
) -> None:
    """Add the label, the targets and the weight. `sections` has the layout's section for each input name."""
    data = config.data
    jet_tasks = [task for task in config.tasks if task.init_args.input_name == data.global_object]
    jet_tasks.sort(key=lambda task: (not task.class_path.endswith("ClassificationTask"), _is_auxiliary(task, data)))
    main_task = next(iter(jet_tasks), None)
    if main_task is None and not draft.get_override("label"):
        draft.errors["model.tasks"] = f"no task has the input_name {data.global_object}. Add one, or set label"
    for task in config.tasks:
        arguments, kind = task.init_args, task.class_path.rpartition(".")[2]
        with draft.collect_error(f"model.tasks.{arguments.name}"):
            if (section := sections.get(arguments.input_name)) is None:
                raise TranslationError(f"its input_name {arguments.input_name} is not one of {', '.join(sections)}")
            if kind in ("RegressionTask", "GaussianRegressionTask"):
                _add_regression_targets(arguments, data, draft, section)
            elif kind not in ("ClassificationTask", "VertexingTask"):
                raise TranslationError(f"a layout has no equivalent of {task.class_path}")
            elif not arguments.label:
                raise TranslationError("it has no label")
            elif kind == "VertexingTask":
                if section is not draft.content.get(TRACKS) or "truth" in draft.content:
                    raise TranslationError("a layout has only one vertexing task, on its first collection")
                draft.content["truth"] = {"track_vertex": data.get_column(arguments.input_name, arguments.label)}
            elif task is main_task:
                _add_label(arguments, data, draft, input_files)
            else:
                draft.add_target(section, arguments.name, _build_categorical_target(arguments, data))
        if arguments.sample_weight and task is main_task:
            draft.content["jets"]["weight"] = data.get_column(arguments.input_name, arguments.sample_weight)
        elif arguments.sample_weight and (
            not main_task or arguments.sample_weight != main_task.init_args.sample_weight
        ):
            draft.notes.append(f"model.tasks.{arguments.name}.sample_weight is not used: all tasks share jets.weight.")


def _is_auxiliary(task: _Task, data: _Data) -> bool:
    return task.init_args.name != f"{data.global_object}_classification"


def _add_regression_targets(task: _TaskArguments, data: _Data, draft: Draft, section: dict[str, Any]) -> None:
    if not task.targets or len(task.target_denominators) not in (0, len(task.targets)):
        raise TranslationError("it needs targets, and either no target_denominators or one for each")
    for index, target in enumerate(task.targets):
        names = [target, *task.target_denominators[index : index + 1]]
        formula = " / ".join(data.get_column(task.input_name, name) for name in names)
        draft.add_target(section, task.name if len(task.targets) == 1 else f"{task.name}_{target}", formula)


def _list_class_codes(task: _TaskArguments, class_count: int) -> list[list[int]]:
    """Return the values of the label for each class index. A value that `label_map` omits is its own index."""
    indices = {index: index for index in range(class_count)} | (task.label_map or {})
    return [[code for code in indices if indices[code] == index] for index in range(class_count)]


def _build_categorical_target(task: _TaskArguments, data: _Data) -> dict[str, Any]:
    class_count = len(task.class_names) or task.output_size or DEFAULT_CLASS_COUNTS.get(task.label or "")
    if not class_count:
        raise TranslationError("its number of classes is unknown. Set class_names")
    formula = column = data.get_column(task.input_name, task.label or "")
    label_map = task.label_map or {}
    for index in sorted(set(label_map.values()), reverse=True):
        condition = " or ".join(f"{column} == {code}" for code in label_map if label_map[code] == index)
        formula = f"where({condition}, {index}, {formula})"
    return {"value": formula, "categories": list(range(max(class_count, 2)))}  # one output is a binary task


def _add_label(task: _TaskArguments, data: _Data, draft: Draft, input_files: Sequence[Path]) -> None:
    label = task.label or ""
    column, dataset = data.get_column(task.input_name, label), data.get_dataset(task.input_name)
    if draft.get_override("label", "classes"):
        draft.content["label"] = {"column": column}
        return
    names = task.class_names or _read_class_names(input_files, dataset, label)
    if not names and not input_files:
        return  # scoring reads no label
    if not names:
        raise TranslationError(
            f"it has no class_names, and the dataset {dataset} of {input_files[0]} has no attribute {label}. Set "
            "class_names, or give the codes, as in `label: {classes: {b: 0, c: 1, light: 2}}`"
        )
    names = ["other", *names] if len(names) == 1 else names
    codes = _list_class_codes(task, len(names))
    if sum(map(bool, codes)) < 2:
        raise TranslationError("its label_map leaves fewer than two classes")
    set_label(draft, {name: members for name, members in zip(names, codes, strict=True) if members}, column)


def _read_class_names(paths: Sequence[Path], dataset: str, attribute: str) -> list[str]:
    """Return the `attribute` of `dataset` in the first of the HDF5 files `paths` that has it, or []."""
    import h5py  # imported lazily, because it is slow to load

    for path in paths:
        try:
            with h5py.File(path, "r", locking=False) as file:
                names = list(file[dataset].attrs[attribute])
        except OSError, KeyError, TypeError:
            continue
        return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in names]
    return []
