"""Recognise kinematic and impact-parameter columns by their names, so that the physics features can use them.

A collection's quantity is derived only from columns that the config's inputs read, so that no information is added.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ectsearch.ingest.layout.formulas import list_columns, parse_formula, quote_column
from ectsearch.ingest.translation.draft import Draft, build_entries

LENGTH_EXPONENTS = {"um": -3, "mm": 0, "cm": 1, "m": 3}
ATLAS_NAMES = re.compile("z0SinTheta|qOverP|btagJes|ftagTruth|numberOfPixel")
GEV_NAMES = re.compile(r"^(part|trk|pfcand|cpfcand?|npfcand?|pfcands|track)[_.]", re.IGNORECASE)
# Each template's {} is a column, named in lower case and without its collection's prefix, or a jet's quantity.
# The first template whose columns exist is used.
KINEMATIC_TEMPLATES = {
    "pt": [
        "{pt}",
        "hypot({px}, {py})",
        *(f"exp({{{name}}})" for name in ("pt_log", "log_pt", "pt_log_nopuppi")),
        *(f"{{jet_pt}} * {{{name}}}" for name in ("ptfrac", "pt_frac")),
        "1 / abs({qoverp}) / cosh({jet_eta} + {deta})",
    ],
    "eta": [
        "{eta}",
        "arcsinh({pz} / hypot({px}, {py}))",
        "{jet_eta} + where({jet_eta} > 0, 1, -1) * {mirrored_deta}",
        *(f"{{jet_eta}} + {{{name}}}" for name in ("deta", "eta_rel")),
    ],
    "charge": ["{charge}", "{q}", "sign({qoverp})"],
}
RELATIVE_PHI_TEMPLATES = ["{jet_phi} + {dphi}", "{jet_phi} + {phi_rel}"]
ABSOLUTE_PHI_TEMPLATES = ["{phi}", "arctan2({py}, {px})"]
# The names of the uncertainties, and of the significances that they can be recovered from, for a column {}.
ERROR_NAMES = ("{}err", "{}_err", "{}error", "{}_error", "{}uncertainty", "error{}")
SIGNIFICANCE_NAMES = (
    "{}sig",
    "{}_sig",
    "{}_significance",
    "lifetimesigned{}significance",
    "ip3d_signed_{}_significance",
)


@dataclass(frozen=True)
class Convention:
    """How a producer stores impact parameters.

    Attributes:
        d0: The name of the transverse column.
        z0: The name of the longitudinal column.
        is_negated: Whether `d0` has the opposite sign to the schema's.
        unit: The length unit, or None if the names do not determine it.
        prefixes: The collection prefixes that identify the producer, or () for any.
        marker: A further column that identifies the producer.
    """

    d0: str
    z0: str
    is_negated: bool
    unit: str | None
    prefixes: tuple[str, ...] = ()
    marker: str | None = None


CONVENTIONS = (
    Convention("d0", "z0sintheta", True, "mm"),  # ATLAS
    Convention("d0val", "dzval", False, "mm"),  # JetClass
    Convention("dxy", "dz", True, "cm", marker="dzsig"),  # CMS's DNNTuples. FCC's ntuples have dxy and dz in mm.
    Convention("d0", "dz", True, "cm", ("pfcands_",)),  # PFNano
    Convention("d0", "dz", False, "cm", ("cpfcan_",)),  # DeepNtuples
    Convention("d0", "dz", False, "mm", ("track.", "track_")),  # Delphes
    Convention("d0", "z0", False, "mm", ("trk_",)),  # the paper's files
    Convention("d0", "z0", False, None),
    Convention("d0", "dz", False, None),
    Convention("dxy", "dz", True, None),
)


@dataclass
class InputCollection:
    """A collection of a config.

    Attributes:
        keys: The keys of its section in the layout.
        section: That section, which `add_quantities` completes.
        features: The formula of each input variable.
        columns: The per-item columns that `features` read.
        dataset_prefix: The HDF5 dataset's part of each column name, with its dot.
        prefix: The lower-case prefix that most column names have after `dataset_prefix`.
        fields: The formula that refers to each column, by its lower-case name without the prefixes.
    """

    keys: tuple[str, ...]
    section: dict[str, Any]
    features: dict[str, str]
    columns: list[str]
    dataset_prefix: str = ""
    prefix: str = field(init=False)
    fields: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        names = {column.removeprefix(self.dataset_prefix).lower(): column for column in self.columns}
        self.prefix, self.fields = find_common_prefix(names), {}
        for name, column in names.items():
            short_name = name.removeprefix(self.prefix).removeprefix("btagip_")
            if not short_name.startswith("jet_"):  # reserved for the templates
                self.fields[short_name] = quote_column(column)
        # JetClass and DNNTuples mirror Δη, so that it is positive away from η = 0.
        if self.prefix == "part_" and "deta" in self.fields:
            self.fields["mirrored_deta"] = self.fields["deta"]
        elif self.prefix in ("pfcand_", "cpfcand_", "npfcand_") and self.fields.keys() >= {"etarel", "phirel"}:
            self.fields |= {"mirrored_deta": self.fields["etarel"], "dphi": self.fields["phirel"]}
        elif self.prefix == "cpfcan_":
            # DeepNtuples stores |dxy|. The sign is recovered from the lifetime sign and the side of the jet axis.
            self.fields.pop("dxy", None)
            template = "{btagpf_tracksip2dval} * sign(delta_phi({phi}, jet_phi))"
            if formulas := self.find_formulas([template], [{}]):
                self.fields["d0"] = formulas[0]

    def find_formulas(self, templates: Iterable[str], jets: Sequence[Mapping[str, str]]) -> list[str]:
        """Return the first of `templates` whose columns exist, once for each of the alternative `jets`, or []."""
        for template in templates:
            try:
                return list(dict.fromkeys(template.format_map({**self.fields, **jet}) for jet in jets))
            except KeyError:
                continue
        return []

    def find_field(self, patterns: Iterable[str], name: str) -> str | None:
        """Return the first column that one of `patterns` names, with `name` or its short form in place of {}."""
        stems = (name, name.removesuffix("val").removesuffix("sintheta"))
        names = [pattern.format(stem) for pattern in patterns for stem in stems]
        return next((self.fields[name] for name in names if name in self.fields), None)


def find_common_prefix(names: Iterable[str]) -> str:
    """Return the text up to the first `_` or `.` that more than half of `names` start with, or an empty string."""
    counts = Counter(match[0] if (match := re.match("[^_.]+[_.]", name)) else "" for name in names)
    return next((prefix for prefix, count in counts.items() if 2 * count > counts.total()), "")


def list_formula_columns(formulas: Iterable[str]) -> list[str]:
    """Return the distinct columns that `formulas` read."""
    return list_columns(*map(parse_formula, formulas))


def add_quantities(
    draft: Draft,
    jets: Sequence[Mapping[str, str]],
    jet_features: Mapping[str, str],
    collections: Sequence[InputCollection],
) -> None:
    """Add the units, the standard quantities and the remaining features to `draft`.

    Args:
        draft: Its `jets` section and the sections of `collections` are updated.
        jets: The alternatives for the jet's columns, each with `jet_pt`, `jet_eta`, `jet_phi` and `jet_mass`.
        jet_features: The formula of each per-jet input variable.
        collections: The config's collections.
    """
    section = draft.content["jets"]
    for name in ("pt", "eta"):
        if override := draft.get_override("jets", name):
            alternatives = override if isinstance(override, list) else [override]
            jets = [{**jet, f"jet_{name}": f"({text})"} for jet in jets for text in alternatives]
        section[name] = list(dict.fromkeys(jet[f"jet_{name}"] for jet in jets))
    if masses := [jet["jet_mass"] for jet in jets if jet["jet_mass"] in jet_features.values()]:
        section["mass"] = masses[:1]
    _add_azimuths(draft, jets, collections)
    _set_features(draft, ("jets",), section, jet_features)
    for collection in collections:
        for name, templates in KINEMATIC_TEMPLATES.items():
            if formulas := collection.find_formulas(templates, jets):
                collection.section[name] = formulas
        _add_impact_parameters(draft, collection, jets)
        if "charge" in collection.section or "measured" in collection.section:
            collection.section["keep_neutral"] = True
        _set_features(draft, collection.keys, collection.section, collection.features)
    _set_units(draft, [*section["pt"], *(column for collection in collections for column in collection.columns)])


def _add_azimuths(draft: Draft, jets: Sequence[Mapping[str, str]], collections: Sequence[InputCollection]) -> None:
    """Add the formulas of φ for `jets` and `collections` to `draft`.

    If the inputs are Δφ, a jet's missing φ defaults to 0. That rotates the whole jet, which changes no feature.
    """
    override = draft.get_override("jets", "phi")
    formulas = [f"({override})"] if isinstance(override, str) else [jet["jet_phi"] for jet in jets]
    is_relative = any(collection.find_formulas(RELATIVE_PHI_TEMPLATES, jets) for collection in collections)
    alternatives = [{"jet_phi": text} for text in dict.fromkeys([*formulas, "0"] if is_relative else formulas)]
    for collection in collections:
        templates = RELATIVE_PHI_TEMPLATES if is_relative else ABSOLUTE_PHI_TEMPLATES
        if phi := collection.find_formulas(templates, alternatives):
            collection.section["phi"] = [text.removeprefix("0 + ") for text in phi]
            draft.content["jets"]["phi"] = [jet["jet_phi"] for jet in alternatives]


def _add_impact_parameters(draft: Draft, collection: InputCollection, jets: Sequence[Mapping[str, str]]) -> None:
    convention = next((convention for convention in CONVENTIONS if _matches_convention(collection, convention)), None)
    if convention is None:
        return
    d0, z0, section = collection.fields[convention.d0], collection.fields[convention.z0], collection.section
    # The first recognised collection determines `units.length`, and the others are converted to it.
    unit = draft.get_override("units", "length")
    if not (unit or convention.unit):
        draft.notes.append(
            f"{d0} and {z0} are plain features, because their names do not determine their unit. For the crossing and "
            "vertex features, set units.length in a layout that extends this config."
        )
        return
    factor = ""
    if not unit and convention.unit:
        unit = draft.content["units"].setdefault("length", convention.unit)
        if exponent := LENGTH_EXPONENTS[convention.unit] - LENGTH_EXPONENTS[unit]:
            factor = f" * {10**exponent}"
    z0_factors = [factor]
    if convention.z0 == "z0sintheta":
        z0_factors = [f" * cosh({eta}){factor}" for eta in collection.find_formulas(KINEMATIC_TEMPLATES["eta"], jets)]
        if not z0_factors:
            draft.notes.append(f"{d0} and {z0} are plain features, because no input gives the tracks' η.")
            return
    section["d0"] = [f"{'-' if convention.is_negated else ''}{d0}{factor}"]
    section["z0"] = [z0 + z0_factor for z0_factor in z0_factors]
    names = (convention.d0, convention.z0)
    errors = [collection.find_field(ERROR_NAMES, name) for name in names]
    if all(errors):
        section["measured"] = " and ".join(f"{error} > 0" for error in errors)
    else:
        errors = [error or _recover_error(collection, name) for error, name in zip(errors, names, strict=True)]
        section["measured"] = f"abs({d0}) + abs({z0}) > 0"
    if all(errors):
        section["d0_error"] = [f"{errors[0]}{factor}"]
        section["z0_error"] = [f"{errors[1]}{z0_factor}" for z0_factor in z0_factors]


def _matches_convention(collection: InputCollection, convention: Convention) -> bool:
    has_columns = all(name in collection.fields for name in (convention.d0, convention.z0, convention.marker) if name)
    return has_columns and collection.prefix in (convention.prefixes or (collection.prefix,))


def _recover_error(collection: InputCollection, name: str) -> str | None:
    """Return the formula of the uncertainty of the column `name` from its significance, or None without one."""
    value, significance = collection.fields[name], collection.find_field(SIGNIFICANCE_NAMES, name)
    return significance and f"where(abs({value} * {significance}) > 0, abs({value} / {significance}), 1)"


def _set_features(draft: Draft, keys: tuple[str, ...], section: dict[str, Any], features: Mapping[str, str]) -> None:
    """Add `features` to `section`, except for plain columns that a standard quantity already represents.

    Such a duplicate has no known parity, which would disable the mirror augmentation.
    """
    overrides = draft.get_override(*keys)
    represented: set[str] = set()
    for name in ("pt", "eta", "phi", "mass", "charge", "d0", "z0", "d0_error", "z0_error"):
        if name in section and not (isinstance(overrides, Mapping) and name in overrides):
            # A significance may have a lifetime sign, which the uncertainty does not retain.
            formulas = [text for text in section[name] if not (name.endswith("_error") and text.startswith("where("))]
            represented.update(map(quote_column, list_formula_columns(formulas)))
    if "pt" not in section and "charge" in section:  # the sign of q/p does not represent it
        represented = {column for column in represented if [f"sign({column})"] != section["charge"]}
    if remaining := {name: formula for name, formula in features.items() if formula not in represented}:
        section["features"] = build_entries(remaining)


def _set_units(draft: Draft, columns: Sequence[str]) -> None:
    units = draft.content["units"]
    is_atlas = any(map(ATLAS_NAMES.search, columns))
    units["momentum"] = "MeV" if is_atlas else "GeV"
    units.setdefault("length", "mm")  # no quantity is a length, or an override sets the unit
    if not (is_atlas or any(map(GEV_NAMES.match, columns)) or draft.get_override("units", "momentum")):
        draft.notes.append(
            "Momenta are read as GeV, because the names do not determine their unit. For another, set units.momentum "
            "in a layout that extends this config."
        )
    # A config may select pile-up tracks, which are far from the primary vertex, and q/p may have any scale.
    units["unchecked"] = ["track_z0", "track_pt"] if is_atlas else ["track_z0"]
