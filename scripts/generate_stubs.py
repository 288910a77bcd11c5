"""Compile proto/ into smg_grpc_servicer/proto/. With --check, fail if the result differs."""

import sys
import tempfile
from pathlib import Path

import grpc_tools
import smg_grpc_proto
from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("smg/servicer/v1")
TARGET = ROOT / "smg_grpc_servicer" / "proto"
INCLUDED = (
    ROOT / "proto",
    Path(smg_grpc_proto.__file__).with_name("proto"),
    Path(grpc_tools.__file__).with_name("_proto"),
)


def compile_stubs() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        sources = [str(PACKAGE / path.name) for path in (ROOT / "proto" / PACKAGE).glob("*.proto")]
        if protoc.main(["protoc", *(f"-I{each}" for each in INCLUDED), *outputs, *sources]):
            sys.exit("protoc failed")
        # The Python package `smg` is the router's, so the stubs live in ours.
        return {
            path.name: path.read_text()
            .replace("from smg.servicer.v1 import", "from smg_grpc_servicer.proto import")
            .replace("\nimport sglang_", "\nfrom smg_grpc_proto.generated import sglang_")
            for path in (out / PACKAGE).iterdir()
        }


def main() -> None:
    for name, text in compile_stubs().items():
        path = TARGET / name
        if "--check" not in sys.argv:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path.relative_to(ROOT)} is stale: run `make stubs`")


if __name__ == "__main__":
    main()
