"""Reads how a sentence-transformers model makes one vector of its tokens' states.

What cannot be followed raises ValueError. Nothing here needs torch: `pooling.py` does the sums.
"""

from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field
from tokenizers import Tokenizer

from smg_grpc_servicer.errors import quoted

T = TypeVar("T")

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_POOLED = "sentence_embedding"
# In the order in which their results are joined.
_OLD_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_CONFIGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_MODEL_CONFIG = "config_sentence_transformers.json"


# An unknown setting of a module may change its result, so it is refused.
class Dense(Struct, frozen=True, forbid_unknown_fields=True):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


class LayerNorm(Struct, frozen=True, forbid_unknown_fields=True):
    dimension: int


class Normalize(Struct, frozen=True, forbid_unknown_fields=True):
    pass


Step = Dense | LayerNorm | Normalize
_STEPS: dict[str, type[Step]] = {"Dense": Dense, "LayerNorm": LayerNorm, "Normalize": Normalize}


class Recipe(Struct, frozen=True):
    """Equal for two checkpoints that differ only in their weights."""

    modes: tuple[Mode, ...]
    steps: tuple[Step, ...] = ()
    truncate_dim: int | None = None

    @property
    def needs_every_token(self) -> bool:
        return set(self.modes) != {"lasttoken"}

    def __str__(self) -> str:
        words = [f"{' + '.join(self.modes)} pooling", *map(repr, self.steps)]
        words += [f"the first {self.truncate_dim} dimensions"] if self.truncate_dim else []
        return ", then ".join(words)


class Modules(Struct, frozen=True):
    folder: Path
    recipe: Recipe
    # Each step's own folder, within `folder`.
    step_paths: tuple[str, ...]
    max_tokens: int | None


class _Entry(Struct):
    type: str
    path: str


class _Model(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: int | None = None


class _Output(Struct):
    method: str = "forward"
    method_output_name: Any = "last_hidden_state"


class _Tokenizer(Struct):
    # Where there is no limit, this is 1e30.
    model_max_length: float | None = None
    do_lower_case: bool | None = None


class _Transformer(Struct):
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, _Output] = field(default_factory=dict)
    max_seq_length: int | None = None
    do_lower_case: bool = False
    # Two settings, each under its old name and its new.
    config_args: dict[str, Any] | None = None
    config_kwargs: dict[str, Any] | None = None
    tokenizer_args: _Tokenizer | None = None
    processor_kwargs: _Tokenizer | None = None


class _Pooling(Struct, forbid_unknown_fields=True):
    embedding_dimension: int
    pooling_mode: Mode | tuple[Mode, ...]
    include_prompt: bool = True


def config_files(folder: Path) -> list[str]:
    """All that `read_modules` may read besides modules.json, which has to be there."""
    names = [_config_of(each.path) for each in _read(folder, "modules.json", list[_Entry])]
    return [*names, *_TRANSFORMER_CONFIGS, _MODEL_CONFIG, "tokenizer_config.json", "tokenizer.json"]


def read_modules(folder: Path, *, is_classifier: bool = False) -> Modules | None:
    """None where the model's output is to stay as SGLang gives it."""
    if not (folder / "modules.json").exists():
        if not is_classifier and (folder / "1_Pooling" / "config.json").exists():
            raise ValueError("it has 1_Pooling/config.json, but modules.json is missing")
        return None
    entries = [(_kind_of(each), each.path) for each in _read(folder, "modules.json", list[_Entry])]
    entries = [(kind, path) for kind, path in entries if kind != "Dropout"]
    kinds = [kind for kind, _ in entries]
    if is_classifier:
        if kinds == ["Transformer"]:
            return None
        raise ValueError(
            f"config.json declares a classifier, and modules.json {', '.join(kinds)}. "
            "Remove modules.json to classify"
        )
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= set(_STEPS):
        raise ValueError(
            f"modules.json has {', '.join(kinds) or 'no module'}. Supported are Transformer, then "
            f"Pooling, then any of {', '.join(_STEPS)}"
        )
    if PurePosixPath(entries[0][1]).parts:
        raise ValueError(f"the Transformer is in {entries[0][1]}: move its files to the top folder")
    model = _read(folder, _MODEL_CONFIG, _Model, if_absent={})
    if prompt := model.prompts.get(model.default_prompt_name or ""):
        raise ValueError(
            f"default_prompt_name in {_MODEL_CONFIG} puts {quoted(prompt)} before each text, and "
            "this server gets tokens. Set it to null, and let clients send the prompt"
        )
    modes, width = _read_pooling(folder, entries[1][1])
    steps = _read_steps(folder, entries[2:], width, model)
    paths = tuple(path for _, path in entries[2:])
    return Modules(folder, Recipe(modes, steps, model.truncate_dim), paths, _read_limit(folder))


def _kind_of(entry: _Entry) -> str:
    if entry.path.startswith("/") or ".." in PurePosixPath(entry.path).parts:
        raise ValueError(f"modules.json names {quoted(entry.path)}, outside the model's folder")
    # The classes have moved within the package, and kept their names.
    is_standard = entry.type.startswith("sentence_transformers.")
    return entry.type.rpartition(".")[2] if is_standard else quoted(entry.type)


def _config_of(path: str) -> str:
    return str(PurePosixPath(path, "config.json"))


def _read_pooling(folder: Path, path: str) -> tuple[tuple[Mode, ...], int]:
    name = _config_of(path)
    config = _read(folder, name, dict[str, Any])
    if "word_embedding_dimension" in config:
        config.setdefault("embedding_dimension", config.pop("word_embedding_dimension"))
    switched_on = [mode for switch, mode in _OLD_SWITCHES.items() if config.pop(switch, False)]
    config.setdefault("pooling_mode", switched_on or "mean")
    pooling = _convert(config, name, _Pooling)
    mode = pooling.pooling_mode
    modes = (mode,) if isinstance(mode, str) else mode
    if not modes:
        raise ValueError(f"{name} has no pooling mode")
    if not pooling.include_prompt and Recipe(modes).needs_every_token:
        raise ValueError(
            f"include_prompt is false in {name}, and a request cannot say where its prompt ends"
        )
    return modes, pooling.embedding_dimension * len(modes)


def _read_steps(
    folder: Path, entries: list[tuple[str, str]], width: int, model: _Model
) -> tuple[Step, ...]:
    steps, result = [], _POOLED
    for kind, path in entries:
        name = _config_of(path)
        config = _read(folder, name, dict[str, Any], if_absent={} if kind == "Normalize" else None)
        source = config.pop("module_input_name", _POOLED)
        if source != result:
            raise ValueError(f"{path} reads {source}, and the module before it gives {result}")
        result = config.pop("module_output_name", None) or source
        steps.append(step := _convert(config, name, _STEPS[kind]))
        if isinstance(step, Normalize):
            continue
        takes = step.in_features if isinstance(step, Dense) else step.dimension
        if takes != width:
            raise ValueError(f"{path} takes {takes} dimensions, and is given {width}")
        width = step.out_features if isinstance(step, Dense) else width
    wanted = {"SentenceTransformer": _POOLED, "CrossEncoder": "scores"}.get(model.model_type)
    if result != wanted:
        raise ValueError(f"a {model.model_type} whose last module gives {result} is not supported")
    return tuple(steps)


def _read_limit(folder: Path) -> int | None:
    """The most tokens that the Transformer module reads, once its other settings have passed."""
    name = next((each for each in _TRANSFORMER_CONFIGS if (folder / each).exists()), None)
    transformer = _read(folder, name, _Transformer) if name else _Transformer()
    tokenizer = _read(folder, "tokenizer_config.json", _Tokenizer, if_absent={})
    if (task := transformer.transformer_task) != "feature-extraction":
        raise ValueError(f"transformer_task in {name} is {task}, not feature-extraction")
    outputs = transformer.modality_config
    output = outputs.get("text") or outputs.get("message") or _Output()
    if output not in (_Output(), _Output(method_output_name=["last_hidden_state"])):
        raise ValueError(
            f"{name} pools {output.method_output_name} of {output.method}, "
            "not last_hidden_state of forward"
        )
    overrides = transformer.config_args or transformer.config_kwargs or {}
    if keys := sorted(set(overrides) - {"trust_remote_code"}):
        raise ValueError(f"{name} overrides {', '.join(keys)}: move that into config.json")
    if transformer.do_lower_case and not _lowers_case(folder, tokenizer):
        raise ValueError(
            f"do_lower_case is true in {name}, but the tokenizer keeps the case, and this server "
            "gets tokens. Add a Lowercase normalizer to tokenizer.json"
        )
    given = transformer.tokenizer_args or transformer.processor_kwargs or _Tokenizer()
    limit = given.model_max_length or transformer.max_seq_length or tokenizer.model_max_length
    return int(limit) if limit and 0 < limit < 2**31 else None


def _lowers_case(folder: Path, config: _Tokenizer) -> bool:
    if not (file := folder / "tokenizer.json").exists():
        return bool(config.do_lower_case)
    normalizer = Tokenizer.from_file(str(file)).normalizer
    return normalizer is not None and "A" not in normalizer.normalize_str("A")


def _read(folder: Path, name: str, kind: type[T], if_absent: object = None) -> T:
    try:
        value = msgspec.json.decode((folder / name).read_bytes())
    except FileNotFoundError:
        if if_absent is None:
            raise ValueError(f"{name} is missing") from None
        value = if_absent
    except (OSError, msgspec.DecodeError) as error:
        raise ValueError(f"{name}: {getattr(error, 'strerror', None) or error}") from None
    return _convert(value, name, kind)


def _convert(value: object, name: str, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"{name}: {error}") from None
