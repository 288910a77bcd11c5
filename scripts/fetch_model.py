"""Print the local folder of a model, downloading it from the hub first if need be."""

import sys
from pathlib import Path

from huggingface_hub import snapshot_download


def fetch_model(name: str) -> str:
    if Path(name).is_dir():
        return name
    wanted = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns=["coreml/*", "onnx/*"])


if __name__ == "__main__":
    print(fetch_model(sys.argv[1]))
