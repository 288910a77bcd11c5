import argparse
import os

from huggingface_hub import list_repo_files, snapshot_download

from smg_grpc_servicer.errors import FatalError, one_line, quoted
from smg_grpc_servicer.logs.lines import configure_logging
from smg_grpc_servicer.weights.cache import check_writable, sweep_downloads

# Copies of the weights that SGLang does not read.
_OTHER_FORMATS = (
    *("*.h5", "*.msgpack", "*.ot", "*.tflite", "*.onnx", "*.gguf", "*.pth"),
    *("coreml/*", "metal/*", "onnx/*", "openvino/*", "original/*"),
)


def run(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("names", nargs="+", metavar="ORG/NAME[@REVISION]", help="on the model hub")
    parser.add_argument(
        "--cache-dir",
        default=os.environ.get("SMG_SERVICER_CACHE_DIR"),
        help="as for serve (default: $SMG_SERVICER_CACHE_DIR)",
    )
    args = parser.parse_args(argv)
    configure_logging("download", "info", "text")
    if args.cache_dir:
        check_writable(args.cache_dir)
        sweep_downloads(args.cache_dir)
    for word in args.names:
        name, _, revision = word.partition("@")
        try:
            print(_download(name, revision or None))
        except Exception as error:  # noqa: BLE001 - the hub's, its HTTP client's or the disk's
            raise FatalError(f"cannot download {quoted(word)}: {one_line(error)}") from None
    return 0


def _download(name: str, revision: str | None) -> str:
    unread = list(_OTHER_FORMATS)
    files = [each for each in list_repo_files(name, revision=revision) if "/" not in each]
    if any(each.endswith(".safetensors") for each in files):
        unread += [each for each in files if each.endswith((".bin", ".pt"))]
    return str(snapshot_download(name, revision=revision, ignore_patterns=unread))
