"""Compares a checkpoint's configuration with the one that the running model was built from."""

import copy
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Mistral's own format has the second.
_FILES = ("config.json", "params.json")
# These are about saving, training or sampling, or show in the tensors if they matter.
_HARMLESS = re.compile(
    r"_.*|\w+_version|architectures|auto_map|(torch_)?dtype|use_cache|return_dict|label2id"
    r"|\w*(dropout|pdrop|layerdrop|drop_path|initializer_|init_std|checkpointing|jitter)\w*"
    r"|\w*(aux|z)_loss\w*|seq_aux|output_(attentions|hidden_states|router_logits)|pretraining_tp"
    r"|(bos|eos|pad)_token_id|task_specific_params|problem_type|ep_size"
    r"|num_nextn_predict_layers|mtp_num_hidden_layers"
)
# Version 4 of transformers may write these into the configuration of any model.
_BOILERPLATE = re.compile(
    r"is_decoder|add_cross_attention|tie_encoder_decoder|pruned_heads|torchscript|use_bfloat16"
    r"|do_sample|temperature|top_[kp]|typical_p|(min|max)_length|\w+_penalty|num_beam\w+"
)
# What tools note about themselves in a quantization_config.
_NOTES = ("meta", "producer", "global_compression_ratio")

Config = dict[str, Any]


def read_config(folder: str | None) -> Config:
    """Empty if there is none. Raises ValueError if it is no JSON object."""
    for path in (Path(folder, name) for name in _FILES) if folder else ():
        if path.is_file():
            if not isinstance(config := json.loads(path.read_bytes()), dict):
                raise ValueError(f"its {path.name} is not a JSON object")
            return config
    return {}


class ServedConfig:
    def __init__(self, folder: str | None, config_class: Any, overrides: Config) -> None:
        # Now, since a trainer may write over the folder.
        self._written = read_config(folder)
        # The running model's, so that no code is run from a checkpoint's folder.
        self._class = config_class
        self._overrides = overrides

    def check(self, folder: str) -> None:
        """Raises ValueError if its model would compute something else from the same tensors."""
        served, new = self._written, read_config(folder)
        if not served:
            return
        if not new:
            raise ValueError("it has no config.json to show that it holds the same model")
        if new.get("model_type") != served.get("model_type"):
            raise _differs("model_type", new.get("model_type"), served.get("model_type"))
        if new == served:
            return
        served, new = (_merged(each, self._overrides) for each in (served, new))
        try:
            served, declared = self._filled_in(served), self._declared()
        except Exception:  # noqa: BLE001
            # SGLang has read it by other means.
            declared = _keys(served) | _keys(new)
        else:
            try:
                new = self._filled_in(new)
            except Exception as error:  # noqa: BLE001
                raise ValueError(f"its config.json is not valid: {error}") from None
        for path, found, running in _differences(new, served):
            key = path[-1]
            if (
                _is_a_copy(path, found, served)
                if running is None
                else _is_a_copy(path, running, new)
            ):
                continue
            if key not in declared and None in (found, running) and _BOILERPLATE.fullmatch(key):
                continue
            if key in declared or _is_a_setting(path) or _is_read_by_sglang(key):
                raise _differs(".".join(path), found, running)

    def _filled_in(self, config: Config) -> Config:
        """With defaults and today's spellings, as versions of transformers save other fields."""
        filled: Config = json.loads(
            self._class.from_dict(copy.deepcopy(config)).to_json_string(use_diff=False)
        )
        return filled

    def _declared(self) -> set[str]:
        return _keys(self._class().to_dict())


def _differs(name: str, found: object, running: object) -> ValueError:
    found, running = ("unset" if each is None else f"{each!s:.200}" for each in (found, running))
    return ValueError(f"its {name} is {found}, and the running model's is {running}")


def _merged(config: Config, overrides: Config) -> Config:
    nested = {
        key: _merged(config[key], value)
        for key, value in overrides.items()
        if isinstance(value, dict) and isinstance(config.get(key), dict)
    }
    return config | overrides | nested


def _keys(config: Config) -> set[str]:
    return set(config).union(*(_keys(each) for each in config.values() if isinstance(each, dict)))


def _differences(
    new: Config, served: Config, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], object, object]]:
    for key in sorted(new.keys() | served.keys()):
        found, running = new.get(key), served.get(key)
        if _is_harmless(key, served, path):
            continue
        if isinstance(found, dict) and isinstance(running, dict):
            yield from _differences(found, running, (*path, key))
        elif "quantization_config" in path and all(map(_is_names, (found, running))):
            if set(found or ()) != set(running or ()):
                yield (*path, key), found, running
        elif found != running:
            yield (*path, key), found, running


def _is_names(value: object) -> bool:
    return value is None or (isinstance(value, list) and all(isinstance(v, str) for v in value))


def _is_harmless(key: str, served: Config, path: tuple[str, ...]) -> bool:
    if "quantization_config" in path:
        # AWQ's version is the layout of its weights.
        is_a_tools = key == "version" and served.get("quant_method") != "awq"
        return is_a_tools or key in _NOTES or key.endswith("_version")
    if key == "type" and "rope_type" in served:
        # Its older name.
        return True
    if key == "max_position_embeddings":
        # It is only a limit, unless the rotary frequencies are scaled by it.
        rope = served.get("rope_parameters") or served.get("rope_scaling") or {}
        return rope.get("rope_type", rope.get("type")) in ("default", "llama3") or not rope
    if key == "pad_token_id" and "bert" in str(served.get("model_type")):
        # RoBERTa and its kin count positions from it.
        return bool(served["model_type"] == "bert")
    return bool(_HARMLESS.fullmatch(key))


def _is_a_copy(path: tuple[str, ...], value: object, other: Config) -> bool:
    """Whether the other has it on the other level: its own, or that of its text model."""
    text = other.get("text_config") or {}
    here, there = (other, text) if len(path) == 1 else (text, other)
    key = path[-1]
    return path[:-1] in ((), ("text_config",)) and here.get(key) is None and there.get(key) == value


def _is_a_setting(path: tuple[str, ...]) -> bool:
    """A part of how positions are encoded or weights are quantized, whoever reads it."""
    return any(re.search("rope|quantization", key) for key in path)


@functools.cache
def _is_read_by_sglang(key: str) -> bool:
    """Trainers add fields of their own. SGLang's models read some that no class declares."""
    import sglang

    use = re.compile(rf"""(config|cfg)(\.|,\s*["']|\.get\(\s*["']|\[["']){re.escape(key)}\b""")
    for package in ("models", "configs", "layers"):
        for path in Path(sglang.__file__).with_name("srt").glob(f"{package}/**/*.py"):
            if key in (text := path.read_text(errors="replace")) and use.search(text):
                return True
    return False
