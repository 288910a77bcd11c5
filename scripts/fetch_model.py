"""Print the local folder of a model, downloading it from the hub first if need be."""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download


def fetch_model(name: str) -> str:
    if Path(name).is_dir():
        return name
    wanted = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
    # An embedding model's dense layers, which older ones have in no other format.
    wanted += ["[0-9]*_*/pytorch_model.bin"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns=["coreml/*", "onnx/*"])


if __name__ == "__main__":
    print(fetch_model(sys.argv[1]))
