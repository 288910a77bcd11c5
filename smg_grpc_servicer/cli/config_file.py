"""Reads --config. Each value stays the text that was typed, as on the command line."""

import json
import re
import unicodedata
from pathlib import Path

import yaml

from smg_grpc_servicer.errors import FatalError, one_line

Value = str | list[str]

# Valid YAML that no loader takes: tabs on a line without content, and after a list's dash.
_IDLE_TABS = re.compile(r"^(?:[ \t]+(?=#|\r?$)| *-[ \t]+)", re.MULTILINE)
# They come with text that is copied from a page, and YAML takes them for letters.
_FALSE_SPACE = re.compile(r"[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000]")
_QUOTED_OR_COMMENT = re.compile(r"""(?<![^ \t\[{,:])(?:"(?:[^"\\]|\\.)*"|'[^']*')|(?<![^ \t])#.*""")


def read_config(path: str) -> dict[str, Value]:
    """By flag name without its dashes, in the order in which they were last given."""
    try:
        data = Path(path).read_bytes()
        text = data.decode(yaml.reader.Reader(data).encoding).removeprefix("\ufeff")
        _refuse_false_spaces(text, path)
        text = _IDLE_TABS.sub(lambda found: found[0].replace("\t", " "), text)
        # Composed and not loaded, since loading reads 1.10 as 1.1, 0300 as 192 and off as False.
        # PyYAML's own scanner refuses every tab, so this is libyaml's.
        return _flags(yaml.compose(text, yaml.CSafeLoader), path)
    except OSError as error:
        raise FatalError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        tabbed = isinstance(error, yaml.MarkedYAMLError) and _is_at_a_tab(error, text)
        cause = f"indent with spaces, not tabs: {one_line(error)}" if tabbed else one_line(error)
        raise FatalError(f"--config {path} is not valid YAML: {cause}") from None


def _is_at_a_tab(error: yaml.MarkedYAMLError, text: str) -> bool:
    return error.problem_mark is not None and text.startswith("\t", error.problem_mark.index)


def _refuse_false_spaces(text: str, path: str) -> None:
    for number, line in enumerate(text.split("\n"), 1):
        if found := _FALSE_SPACE.search(_QUOTED_OR_COMMENT.sub("", line)):
            raise FatalError(
                f"line {number} of --config {path} has a {unicodedata.name(found[0]).lower()} "
                f"(U+{ord(found[0]):04X}): type a plain space, or put the value in quotes"
            )


def _flags(root: yaml.Node | None, path: str) -> dict[str, Value]:
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise FatalError(f"--config {path} must map flag names to values")
    yaml.constructor.SafeConstructor().flatten_mapping(root)
    flags: dict[str, Value] = {}
    for key, node in root.value:
        # A key that a template left blank must not turn a key check off.
        if _is_null(node):
            raise FatalError(f"{key.value} in {path} has no value")
        name = _text(key).lstrip("-").replace("_", "-")
        flags.pop(name, None)
        flags[name] = (
            list(map(_text, node.value)) if isinstance(node, yaml.SequenceNode) else _text(node)
        )
    return flags


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _text(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    # The flags that take a structure take it as JSON.
    return json.dumps(yaml.constructor.SafeConstructor().construct_document(node), default=str)
