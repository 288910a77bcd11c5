import os

import pytest

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.shm import args_segment, images, names
from smg_grpc_servicer.shm.args_segment import HEADER, MAGIC, VERSION
from smg_grpc_servicer.shm.sweep import sweep


@pytest.fixture
def shm(tmp_path):
    (tmp_path / "shm").mkdir()
    return tmp_path / "shm"


def server_files(shm, pid, port=30000):
    """What a running server has. Closing the returned segment is its death."""
    instance = Instance(Instance.new(Settings()).id, Settings(port=port), str(shm.parent))
    segment = args_segment.publish(instance, pid, shm)
    (shm / f"sglang_loads_{instance.id}_00.shm").touch()
    os.mkdir(instance.runtime_dir)
    return instance, segment


def test_the_name_has_the_namespace_and_ends_in_the_pid(monkeypatch):
    assert (
        names.args_segment_name(7)
        == f"multi_tokenizer_args_{os.stat('/proc/self/ns/pid').st_ino}_7"
    )
    real_stat = os.stat
    monkeypatch.setattr(
        os,
        "stat",
        lambda path, **options: real_stat(str(path).replace("/proc", "/missing"), **options),
    )
    assert names.args_segment_name(7) == "multi_tokenizer_args_7"


def test_a_reader_gets_the_arguments_and_leaves_the_segment(shm):
    instance, segment = server_files(shm, 1)
    with segment:
        assert args_segment.read(1, shm) == args_segment.read(1, shm) == instance
        assert (shm / names.args_segment_name(1)).stat().st_mode & 0o777 == 0o600
    with pytest.raises(FatalError, match="no longer running"):
        args_segment.read(1, shm)


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"\x80\x05a pickle", "not written by smg-servicer"),
        (b"", "not written by smg-servicer"),
        (MAGIC + b"\x01", "header is truncated"),
        (HEADER.pack(MAGIC, VERSION, b"0" * 16, 100) + b"{", "truncated: 1 of 100 bytes"),
        (
            HEADER.pack(MAGIC, VERSION + 1, b"0" * 16, 0),
            "has format 2, and this release reads up to 1",
        ),
    ],
)
def test_a_segment_that_cannot_be_read(shm, content, error):
    (shm / names.args_segment_name(1)).write_bytes(content)
    with pytest.raises(FatalError, match=error):
        args_segment.read(1, shm)


def test_the_sweep_goes_by_the_lock_and_not_by_the_pid(shm):
    # The dead owner's pid is in use again, and the live owner's does not exist here.
    dead, dead_segment = server_files(shm, os.getpid())
    dead_segment.close()
    lock = shm.parent / names.warmup_lock_name(names.owner_key(os.getpid()))
    lock.touch()
    live, segment = server_files(shm, 2**22 + 1)
    with segment:
        assert sweep(shm.parent, shm) == 2
        assert {path.name for path in shm.iterdir()} == {
            names.args_segment_name(2**22 + 1),
            f"sglang_loads_{live.id}_00.shm",
        }
    assert [os.path.exists(path) for path in (dead.runtime_dir, lock, live.runtime_dir)] == [
        False,
        False,
        True,
    ]


def test_a_reused_namespace_inode_and_pid(shm):
    _, first = server_files(shm, 1, port=1000)
    with first, pytest.raises(FatalError, match="belongs to another program or a live server"):
        server_files(shm, 1, port=2000)
    sweep(shm.parent, shm)
    with server_files(shm, 1, port=3000)[1]:
        assert args_segment.read(1, shm).settings.port == 3000
        assert len(list(shm.iterdir())) == 2


def test_the_sweep_leaves_foreign_files(shm):
    (shm / "multi_tokenizer_args_1").write_bytes(b"\x80\x05SGLang's own pickle")
    (shm / "multi_tokenizer_args_2").write_bytes(HEADER.pack(MAGIC, VERSION, b"", 0))
    os.mkfifo(shm / "multi_tokenizer_args_3")
    (shm / "multi_tokenizer_args_4").symlink_to("/etc/hostname")
    (shm / "multi_tokenizer_args_5").mkdir()
    (shm / "sglang_loads_someone_00.shm").touch()
    assert sweep(shm.parent, shm) == 0
    assert len(list(shm.iterdir())) == 6


def test_the_sweep_takes_a_dead_newer_releases_files(shm):
    (shm / "multi_tokenizer_args_9_1").write_bytes(HEADER.pack(MAGIC, VERSION + 1, b"a" * 16, 0))
    assert sweep(shm.parent, shm) == 1


def test_image_segments_share_one_copy_or_leave_nothing(shm, monkeypatch):
    assert images.write_segments(["a", "b"], b"pixels", shm)
    assert os.path.samefile(shm / "a", shm / "b")
    images.remove_segments(["a", "b"], shm)

    def no_room(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "link", no_room)
    assert not images.write_segments(["a", "b"], b"pixels", shm)
    assert list(shm.iterdir()) == []
