"""The ONNX input and output conventions of each experiment's software, and one for any other caller."""

from typing import Literal

from ectsearch.errors import UserError
from ectsearch.export.conventions.atlas import Atlas
from ectsearch.export.conventions.base import Convention
from ectsearch.export.conventions.cms import Cms
from ectsearch.export.conventions.generic import Generic

ConventionName = Literal["atlas", "cms", "generic"]
CONVENTIONS: dict[str, type[Convention]] = {convention.name: convention for convention in (Atlas, Cms, Generic)}


def get_convention(name: str) -> type[Convention]:
    """Return the convention class called `name`, or raise `UserError` if there is none."""
    if name not in CONVENTIONS:
        raise UserError(f"Unknown convention {name!r}. Use one of {', '.join(CONVENTIONS)}.")
    return CONVENTIONS[name]
