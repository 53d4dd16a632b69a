"""Detect a weaver or Salt config, translate it, and log the differences from that framework."""

import logging
from collections.abc import Mapping, Sequence
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, CommentedSeq

from ectsearch.errors import UserError
from ectsearch.ingest.translation.draft import IGNORED_KEYS, Draft
from ectsearch.ingest.translation.expressions import MAX_FORMULA_LENGTH
from ectsearch.ingest.translation.salt import SaltConfig, translate_salt_config
from ectsearch.ingest.translation.weaver import WeaverConfig, translate_weaver_config
from ectsearch.yaml_files import MAX_LISTED_ERRORS, validate_content

logger = logging.getLogger(__name__)


def detect_framework(content: Any) -> str | None:
    """Return weaver or Salt if the parsed YAML `content` is one of their configs, and otherwise None."""
    if not isinstance(content, dict) or not content.keys().isdisjoint(["jets", "extends"]):
        return None
    if "inputs" in content:
        return "weaver"
    return "Salt" if isinstance(content.get("data"), dict) or isinstance(content.get("model"), dict) else None


def translate_config(
    content: dict[str, Any], origin: str, overrides: Mapping[str, Any], input_files: Sequence[Path] = ()
) -> dict[str, Any]:
    """Translate a weaver or Salt config into the content of a layout, and log the differences from that framework.

    Args:
        content: The parsed config.
        origin: Its name in messages.
        overrides: The content of the layout that extends the config, or {}. It is read here and merged by the caller.
        input_files: The files to be prepared, which may store Salt's class names. With them, the result is logged.

    Raises:
        UserError: If the config is invalid, or has untranslatable keys that `ignored_keys` in `overrides` omits.
    """
    draft, framework = Draft(overrides), detect_framework(content)
    if framework == "weaver":
        translate_weaver_config(validate_content(WeaverConfig, content, origin), draft)
    else:
        translate_salt_config(validate_content(SaltConfig, content, origin), draft, input_files)
    ignored_keys = validate_content(list[str], overrides.get(IGNORED_KEYS) or [], IGNORED_KEYS)
    if errors := {key: reason for key, reason in draft.errors.items() if key not in ignored_keys}:
        reasons = [f"{key}: {reason}" for key, reason in errors.items()][:MAX_LISTED_ERRORS]
        raise UserError(
            f"{origin}: this {framework} config cannot be translated. {'. '.join(reasons)}. Change the config, or set "
            f"--layout to a file with `extends: {Path(origin).name}`, replacements for these keys, and for those to "
            f"omit, `{IGNORED_KEYS}: [{', '.join(errors)}]`."
        )
    layout: dict[str, Any] = _simplify_lists(draft.content)
    if input_files:
        logger.info("The %s config %s translates to this layout:\n\n%s", framework, origin, format_layout(layout))
        for note in draft.notes:
            logger.warning("%s: %s", Path(origin).name, note)
    return layout


def format_layout(layout: dict[str, Any]) -> str:
    """Return the content `layout` as YAML that --layout accepts."""
    yaml, stream = YAML(), StringIO()
    yaml.width = MAX_FORMULA_LENGTH
    yaml.dump(_set_flow_style(layout), stream)
    return stream.getvalue()


def _set_flow_style(content: Any) -> Any:
    """Return a copy of `content` whose lists are each written on one line."""
    if isinstance(content, dict):
        return {key: _set_flow_style(value) for key, value in content.items()}
    if isinstance(content, list):
        content = CommentedSeq(content)
        content.fa.set_flow_style()
    return content


def _simplify_lists(content: Any) -> Any:
    """Return a copy of `content` in which each list of one formula or code is that value."""
    if isinstance(content, dict):
        return {key: _simplify_lists(value) for key, value in content.items()}
    if isinstance(content, list):
        return content[0] if len(content) == 1 else list(content)
    return content
