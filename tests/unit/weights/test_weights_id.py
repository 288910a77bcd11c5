import hashlib
import os
import shutil

import pytest

from smg_grpc_servicer.weights.digests import Digests
from smg_grpc_servicer.weights.survey import as_loaded, survey_model
from tests.support.waiting import wait_until

ROW = 4096


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for shard in (1, 2):
        (folder / f"model-{shard}.safetensors").write_bytes(bytes([shard]) * ROW * 1000)
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer.json").write_text("{}")
    return folder


def marked(folder, dtype="float32"):
    return survey_model(str(folder), str(folder), dtype)


def id_of(files):
    digests = Digests()
    digests.want([files])
    return wait_until(lambda: digests.id_of(files))


def change_one_row(folder):
    with (folder / "model-2.safetensors").open("r+b") as file:
        file.seek(ROW * 617)
        file.write(bytes(ROW))


def test_two_copies_agree_whatever_their_paths_times_and_other_files(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "elsewhere")
    os.utime(copy / "config.json", (0, 0))
    (copy / "README.md").write_text("notes")
    (copy / "optimizer.pt").write_text("state")
    assert marked(copy) != marked(model)
    assert id_of(marked(copy)) == id_of(marked(model))


def test_a_row_a_dtype_a_tokenizer_or_a_configuration_makes_another(model):
    ids = [id_of(marked(model)), id_of(marked(model, "bfloat16"))]
    change_one_row(model)
    ids.append(id_of(marked(model)))
    for name in ("tokenizer.json", "config.json"):
        (model / name).write_text('{"a": 1}')
        ids.append(id_of(marked(model)))
    assert len(set(ids)) == 5


def test_a_hub_blob_is_known_by_its_name_and_agrees_with_a_plain_copy(model, tmp_path):
    plain = id_of(marked(model))
    (tmp_path / "blobs").mkdir()
    for path in model.iterdir():
        # Small files have git's hash, which is not that of their contents.
        kind = hashlib.sha256 if path.suffix == ".safetensors" else hashlib.sha1
        blob = path.replace(tmp_path / "blobs" / kind(path.read_bytes()).hexdigest())
        path.symlink_to(blob)
    files = marked(model)
    (model / "model-1.safetensors").resolve().unlink()
    assert id_of(files) == plain


def test_files_that_change_before_they_are_hashed_or_while_they_load_get_no_id(model):
    before = marked(model)
    times = os.stat(model / "model-2.safetensors")
    wait_until(lambda: change_one_row(model) or marked(model) != before)
    os.utime(model / "model-2.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    after, digests = marked(model), Digests()
    torn = as_loaded(before, after)
    digests.want([before, torn, after])
    wait_until(lambda: digests.id_of(after))
    assert (digests.id_of(before), digests.id_of(torn)) == ("", "")
