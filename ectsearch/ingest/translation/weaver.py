"""Translate a weaver data config."""

import ast
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ectsearch.ingest.layout.formulas import quote_column
from ectsearch.ingest.translation.draft import Draft, TranslationError, build_entries, set_label
from ectsearch.ingest.translation.expressions import ExpressionTranslator
from ectsearch.ingest.translation.quantities import (
    InputCollection,
    add_quantities,
    find_common_prefix,
    list_formula_columns,
)

JET_PREFIXES = ("jet_", "fj_", "Jet_", "FatJet_", "fatjet_", "j_")
EVENT_COLUMNS = ["event_no", "event", "eventNumber"]
# The last word of the name of each group that describes one aspect of a collection, as in `pf_points`.
GROUP_SUFFIXES = ("points", "features", "vectors", "mask", "coords", "coordinates")


def _get_variable_name(variable: Any) -> Any:
    return variable[0] if isinstance(variable, list) and variable else variable


class _Section(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _remove_nulls(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        return {key: value for key, value in content.items() if value is not None}


class _Group(_Section):
    length: Annotated[int, Field(gt=0)] | None = None
    vars: Annotated[list[Annotated[str, BeforeValidator(_get_variable_name)]], Field(min_length=1)]


class _Labels(_Section):
    type: Literal["simple", "custom"]
    value: Annotated[list[str] | dict[str, str], Field(min_length=1)]


class _Weights(_Section):
    use_precomputed_weights: bool
    weight_branches: list[str] = []
    reweight_basewgt: str | None = None
    reweight_vars: dict[str, Annotated[list[float], Field(min_length=1)]] = {}
    reweight_classes: list[str] = []
    reweight_discard_under_overflow: bool = True


class WeaverConfig(_Section):
    """The keys of a weaver data config that determine the jets, inputs and labels. Others are in `model_extra`."""

    treename: str | None = None
    branch_magic: dict[str, str] = {}
    selection: str | None = None
    test_time_selection: str | None = None
    new_variables: dict[str, str] = {}
    inputs: dict[str, _Group]
    labels: _Labels
    observers: list[str] = []
    monitor_variables: list[str] = []
    weights: _Weights | None = None


def translate_weaver_config(config: WeaverConfig, draft: Draft) -> None:
    """Add the layout that is equivalent to `config` to `draft`."""
    translator = ExpressionTranslator(config.new_variables, config.branch_magic)
    if config.treename:
        draft.content["tree"] = config.treename
    for key in config.model_extra or ():
        if key == "bucketing":
            draft.notes.append("bucketing is not used: jets are packed without padding.")
        elif key != "preprocess":
            draft.errors[key] = "a layout has no equivalent of this key"
    draft.notes.append(
        "preprocess, pad_mode and the variables' centres, scales and limits are not used: each input's transform is "
        "fitted to the training split."
    )
    jet_features, collections = _translate_inputs(config, translator, draft)
    _translate_selection(config, translator, draft)
    if config.weights:
        with draft.collect_error("weights"):
            _translate_weights(config.weights, translator, draft)
    _translate_observers(config, translator, draft, collections)
    add_quantities(draft, _list_jet_alternatives(config, translator), jet_features, collections)
    with draft.collect_error("labels"):
        _translate_labels(config.labels, translator, draft)
    draft.content["jets"]["event"], draft.content["optional"] = EVENT_COLUMNS, ["event"]


def _list_jet_alternatives(config: WeaverConfig, translator: ExpressionTranslator) -> list[dict[str, str]]:
    """Return the usual names of the jet's columns, starting with those that `config` mentions most often."""
    text = config.model_dump_json()
    prefixes = sorted(JET_PREFIXES, key=lambda prefix: -len(re.findall(rf"\b{prefix}(pt|eta)\b", text)))

    def translate_name(name: str) -> str:
        try:
            return translator.translate_expression(name)
        except TranslationError:
            return name  # it is reported as a missing column, if no other alternative exists

    names = ("pt", "eta", "phi", "mass")
    return [{f"jet_{name}": translate_name(prefix + name) for name in names} for prefix in prefixes]


def _list_item_columns(formulas: list[str]) -> list[str]:
    return [column for column in list_formula_columns(formulas) if not column.startswith(JET_PREFIXES)]


def _translate_inputs(
    config: WeaverConfig, translator: ExpressionTranslator, draft: Draft
) -> tuple[dict[str, str], list[InputCollection]]:
    """Return the per-jet features, and the collections, whose sections are added to `draft`."""
    formulas: dict[str, dict[str, str]] = {name: {} for name in config.inputs}
    for name, group in config.inputs.items():
        for variable in group.vars:
            with draft.collect_error(f"inputs.{name}.{variable}"):
                formulas[name][variable] = translator.translate_expression(variable)
    jet_features: dict[str, str] = {}
    groups_by_collection: dict[str, list[str]] = {}
    stems = {name.rpartition("_")[0] for name in config.inputs if name.rpartition("_")[2] in GROUP_SUFFIXES}
    for name, group in config.inputs.items():
        if group.length in (None, 1):
            jet_features |= {} if name.endswith("_mask") else formulas[name]
            continue
        stem = name.rpartition("_")[0]
        if stem not in stems:
            stem = find_common_prefix(_list_item_columns(list(formulas[name].values())))[:-1] or name
        groups_by_collection.setdefault(stem or "tracks", []).append(name)
    if not groups_by_collection and not draft.get_override("tracks"):
        draft.errors["inputs"] = "no group has a length above 1, and a layout needs a collection"
    collections = []
    for index, (name, groups) in enumerate(groups_by_collection.items()):
        keys, section = draft.add_collection(name, is_first=index == 0)
        features: dict[str, str] = {}
        masks: list[str] = []
        for group_name in groups:
            if group_name.rpartition("_")[2] == "mask":
                masks += [text for text in formulas[group_name].values() if not _is_constant_one(text)]
            else:
                features |= formulas[group_name]
        if masks:
            section["valid"] = " and ".join(f"({mask}) != 0" for mask in masks)
        section["max_count"] = max(config.inputs[group_name].length or 0 for group_name in groups)
        collections.append(InputCollection(keys, section, features, _list_item_columns(list(features.values()))))
    draft.notes.append("A jet with more items than a group's length keeps those of highest pT, instead of the first.")
    return jet_features, collections


def _is_constant_one(formula: str) -> bool:
    match ast.parse(formula, mode="eval").body:
        case ast.Call(ast.Name("where"), [_, ast.Constant(1), ast.Constant(1)]):
            return True
    return False


def _translate_selection(config: WeaverConfig, translator: ExpressionTranslator, draft: Draft) -> None:
    if config.selection:
        with draft.collect_error("selection"):
            draft.content["jets"]["keep"] = [translator.translate_expression(config.selection)]
    if config.test_time_selection not in (None, "", config.selection):
        draft.notes.append(
            "test_time_selection is not used: selection applies to all three splits, and `predict` scores every jet."
        )


def _translate_weights(weights: _Weights, translator: ExpressionTranslator, draft: Draft) -> None:
    section = draft.content["jets"]
    if weights.use_precomputed_weights:
        section["weight"] = translator.translate_expression("*".join(weights.weight_branches))
        return
    # weaver gives a weight of 0 to jets outside the bins or the classes, and so never trains on them.
    conditions = [" | ".join(f"({name} == 1)" for name in weights.reweight_classes)] if weights.reweight_classes else []
    if weights.reweight_discard_under_overflow:
        for name, edges in weights.reweight_vars.items():
            conditions += [f"{name} >= {min(edges)}"] if min(edges) > float("-inf") else []
            conditions += [f"{name} <= {max(edges)}"] if max(edges) < float("inf") else []
    if conditions:
        section["keep"] = [*section.get("keep", ()), *map(translator.translate_expression, conditions)]
    if weights.reweight_basewgt:
        section["weight"] = translator.translate_expression(weights.reweight_basewgt)
    draft.notes.append(
        "weights.reweight_method, class_weights and the inner bin edges are not used: the training setting reweight "
        "equalises the classes' spectra in pT and η."
    )


def _translate_observers(
    config: WeaverConfig, translator: ExpressionTranslator, draft: Draft, collections: list[InputCollection]
) -> None:
    item_prefixes = tuple(collection.prefix for collection in collections if collection.prefix)
    spectators = {}
    for name in [*config.observers, *config.monitor_variables]:
        try:
            formula = translator.translate_expression(name) if name.isidentifier() else quote_column(name)
            columns = list_formula_columns([formula])
            is_reduced = re.search(r"\b(sum|mean|min|max|argmax|len|count)\(|\[", formula)
            if not is_reduced and any(column.lower().startswith(item_prefixes) for column in columns):
                raise TranslationError("a spectator has one value per jet")
            # weaver reads observers only from test files.
            spectators[name] = {"value": formula, "optional": True}
        except TranslationError as error:
            draft.notes.append(f"observers.{name} is not stored: {error}.")
    if spectators:
        draft.content["spectators"] = build_entries(spectators)


def _translate_labels(labels: _Labels, translator: ExpressionTranslator, draft: Draft) -> None:
    if isinstance(labels.value, list):
        set_label(draft, {name: translator.translate_expression(name) for name in labels.value})
        return
    # A custom label's meaning is in the user's loss function, so only its name shows whether it is a class index.
    formulas = {name: translator.translate_expression(text) for name, text in labels.value.items()}
    label_name = next((name for name in formulas if re.search("label|class|cls", name, re.IGNORECASE)), None)
    for name, formula in formulas.items():
        if name != label_name:
            target_name = draft.add_target(draft.content["jets"], name, formula)
            draft.notes.append(f"labels.{name} is the regression target {target_name}.")
    if label_name is None:
        return
    formula = formulas[label_name]
    if draft.get_override("label", "classes"):
        draft.content["label"] = {"column": formula}
    elif classes := _infer_classes(ast.parse(formula, mode="eval").body):
        set_label(draft, classes, formula)
    else:
        raise TranslationError(
            f"the classes of {label_name} are not listed. Give their codes, as in `label: {{classes: {{b: 0, c: 1}}}}`"
        )


def _infer_classes(node: ast.expr) -> dict[str, int]:
    """Return the codes of a condition, or of a sum such as `is_b + 2 * is_c`. Return {} for any other `node`."""
    match node:
        case ast.Compare() | ast.BoolOp():
            return {"signal": 1, "other": 0}
        case ast.BinOp(op=ast.Add()):
            terms = ast.unparse(node).split(" + ")
        case _:
            return {}
    classes = {}
    for term in terms:
        if not (match := re.fullmatch(r"(?:(\d+) \* )?([A-Za-z_]\w*)(?: \* (\d+))?", term)):
            return {}
        classes[match[2]] = int(match[1] or 1) * int(match[3] or 1)
    if len(set(classes.values())) < len(terms):
        return {}
    return classes if 0 in classes.values() else classes | {"other": 0}
