"""Reads --config. Each value stays the text that was typed, as on the command line."""

import json
from pathlib import Path

import yaml

from smg_grpc_servicer.errors import FatalError, one_line

Value = str | list[str]


def read_config(path: str) -> dict[str, Value]:
    """By flag name without its dashes, in the order in which they were last given."""
    try:
        # As bytes, so that YAML finds the encoding from a byte-order mark. Composed and not
        # loaded, since loading reads 1.10 as 1.1, 0300 as 192 and off as False.
        return _flags(yaml.compose(Path(path).read_bytes(), yaml.SafeLoader), path)
    except OSError as error:
        raise FatalError(f"cannot read --config {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise FatalError(f"--config {path} is not valid YAML: {one_line(error)}") from None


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
