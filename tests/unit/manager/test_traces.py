import os
import tempfile

import pytest

from smg_grpc_servicer.errors import RequestError
from smg_grpc_servicer.manager.traces import make_trace_folder


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delenv("SGLANG_TORCH_PROFILER_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"smg-servicer-traces-{os.geteuid()}"


def test_traces_go_to_a_private_folder_of_their_own(root):
    assert make_trace_folder(None) == str(root)
    assert make_trace_folder("a/b") == make_trace_folder(f"{root}/a/b") == str(root / "a/b")
    assert root.stat().st_mode & 0o077 == 0


def test_no_caller_leads_them_out_of_it(root, tmp_path):
    make_trace_folder(None)
    (root / "link").symlink_to(tmp_path)
    for path in ("../out", "link/out", f"{tmp_path}/out", f"{root}-out"):
        with pytest.raises(RequestError, match=f"must be below {root}"):
            make_trace_folder(path)
    assert list(tmp_path.iterdir()) == [root]


def test_a_link_in_the_folders_place_is_refused(root, tmp_path):
    root.symlink_to(tmp_path)
    with pytest.raises(RequestError, match="not this user's own folder"):
        make_trace_folder(None)
