"""The generated references are current, links resolve, and the public code is documented."""

import ast
import re

import pytest

from scripts.generate_references import PAGES, REFERENCE_DIRECTORY
from support.commands import ROOT

MARKDOWN_PATHS = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]


def read_prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def get_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("file_name", PAGES)
def test_reference_page_matches_code(file_name):
    assert (REFERENCE_DIRECTORY / file_name).read_text() == PAGES[file_name](), "Run `make docs`."


def test_relative_links_resolve():
    broken_links = []
    for path in MARKDOWN_PATHS:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(path)):
            file_name, _, anchor = link.partition("#")
            target = path.parent / file_name if file_name else path
            if not target.exists() or (anchor and anchor not in get_anchors(target)):
                broken_links.append(f"{path.name}: {link}")
    assert broken_links == []


def test_public_functions_and_classes_have_docstrings():
    undocumented_names = [
        f"{path.relative_to(ROOT)}: {node.name}"
        for path in (ROOT / "ectsearch").rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert undocumented_names == []
