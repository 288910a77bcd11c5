"""The ZIP archive that GetTokenizer sends."""

import functools
import hashlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from smg_grpc_proto.generated import common_pb2

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.weights.survey import TOKENIZER_PATTERNS

_PATTERNS = (
    *TOKENIZER_PATTERNS,
    *(
        "chat_template*",
        "*.jinja",
        "config.json",
        "generation_config.json",
        "*processor_config.json",
    ),
)
_ROUTER_MAX_ENTRIES = 50
_CHUNK_BYTES = 256 << 10


@functools.cache
def build_archive(directory: str | None) -> bytes:
    matches = (path for pattern in _PATTERNS for path in Path(directory or "").glob(pattern))
    files = sorted({path for path in matches if path.is_file()}) if directory else []
    if not 0 < len(files) <= _ROUTER_MAX_ENTRIES:
        raise RequestError(
            "FAILED_PRECONDITION",
            f"the tokenizer has {len(files)} local files, and the router takes 1 to "
            f"{_ROUTER_MAX_ENTRIES}",
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in files:
            # No file times, so that every replica sends the same fingerprint.
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def archive_chunks(archive: bytes) -> Iterator[common_pb2.GetTokenizerChunk]:
    for start in range(0, len(archive), _CHUNK_BYTES):
        chunk = common_pb2.GetTokenizerChunk(data=archive[start : start + _CHUNK_BYTES])
        if start + _CHUNK_BYTES >= len(archive):
            chunk.sha256 = hashlib.sha256(archive).hexdigest()
        yield chunk
