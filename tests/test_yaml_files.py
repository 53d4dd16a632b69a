"""The limits and error messages common to all YAML inputs."""

import pytest
from pydantic import BaseModel, ConfigDict

from ectsearch.errors import UserError
from ectsearch.ingest.layout.spec import load_layout
from ectsearch.yaml_files import MAX_BYTES, MAX_DEPTH, parse_yaml, validate_content


def chain_aliases(alias_count, template):
    return "a0: &a0 [1]\n" + "".join(
        f"a{n + 1}: &a{n + 1} {template.replace('@', f'*a{n}')}\n" for n in range(alias_count)
    )


INVALID_TEXTS = {
    "exponential aliases": (chain_aliases(30, "[@, @, @, @]"), "aliases expand beyond the limit"),
    "exponential merge keys": (chain_aliases(30, "{<<: [@, @, @, @]}"), "aliases expand beyond the limit"),
    "repeated string": (f"a: &a {'x' * 50_000}\nb: [*a, *a]", "line 2: aliases expand"),
    "recursive alias": ("a: &a [*a]", r"alias \*a is inside its own anchor"),
    "deep aliases": (chain_aliases(100, "[@]"), "limit of 32 levels"),
    "deep lists": ("[" * 5000 + "]" * 5000, "limit of 32 levels"),
    "deep mappings": ("".join(f"{' ' * n}a:\n" for n in range(100)), "line 33: nesting"),
    "large file": ("#" * (MAX_BYTES + 1), "limit of 128 KiB"),
    "long integer": ("a: 1" + "0" * 5000, "5001 digits"),
    "long hexadecimal": ("a: 0x" + "f" * 400, "the limit is 64"),
    "long integer in a formula": ("keep: jet_pt < 1" + "0" * 400, "401 digits"),
    "invalid date": ("a: 2020-13-45", "not valid YAML"),
    "wrong tag": ("a: !!bool maybe", "not valid YAML"),
    "unhashable key": ("[[1]]: 2", "not valid YAML"),
    "undefined alias": ("a: *b", "undefined alias"),
}


@pytest.mark.parametrize("name", INVALID_TEXTS)
def test_invalid_file_error_names_the_cause(tmp_path, name):
    text, message = INVALID_TEXTS[name]
    (tmp_path / "layout.yaml").write_text(text)
    with pytest.raises(UserError, match=f"(?s)layout.yaml.*{message}"):
        load_layout(tmp_path / "layout.yaml")


def test_aliases_and_nesting_within_the_limits_are_parsed():
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: 1e-4}", "text") == {"a": {"x": 1}, "b": {"x": 1, "y": 1e-4}}
    text = "[" * MAX_DEPTH + "1" + "]" * MAX_DEPTH
    assert str(parse_yaml(text, "text")) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trakcs: {}", "trakcs: unknown key .*jets, .*tracks"),
        ("units: {lenght: mm}", "units.lenght: unknown key .*momentum, length"),
        ("association: {1: 2}", "association.1: unknown key .*delta_r"),
    ],
)
def test_unknown_layout_key_error_lists_the_valid_keys(tmp_path, text, message):
    (tmp_path / "layout.yaml").write_text(f"extends: zenodo\n{text}")
    with pytest.raises(UserError, match=message):
        load_layout(tmp_path / "layout.yaml")


def test_valid_keys_are_found_through_containers_and_unions():
    class Feature(BaseModel):
        model_config = ConfigDict(extra="forbid")
        value: str = ""
        parity: int = 1

    with pytest.raises(UserError, match=r"party: unknown key \(the valid keys are value, parity\)"):
        validate_content(list[dict[str, str | Feature]], [{"value": {"party": 1}}], "text")
