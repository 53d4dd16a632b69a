"""Modified copies of the rich jets' input file and layout."""

from functools import cache

import uproot
import yaml

from tests.helpers import files
from tests.helpers.rich import RICH_LAYOUT_PATH, RICH_PATH


@cache
def _load_branches():
    return uproot.open(RICH_PATH)["jets"].arrays(how=dict)


def write_rich_file(path, start=0, stop=600, *, removed=(), **functions):
    """Write the jets from `start` to `stop` without the branches `removed`. `functions` compute new branches."""
    branches = {name: values[start:stop] for name, values in _load_branches().items()}
    branches |= {name: compute_branch(branches) for name, compute_branch in functions.items()}
    return files.write_columns(path, {name: branches[name] for name in branches if name not in removed}, tree="jets")


def write_rich_layout(directory, changes):
    """Write the rich layout with `changes`, which map dotted keys to values. None removes a key."""
    content = yaml.safe_load(RICH_LAYOUT_PATH.read_text())
    for dotted_key, value in changes.items():
        *section_keys, key = dotted_key.split(".")
        section = content
        for section_key in section_keys:
            section = section.setdefault(section_key, {})
        if value is None:
            del section[key]
        else:
            section[key] = value
    return files.write_layout(directory, yaml.safe_dump(content, sort_keys=False))
