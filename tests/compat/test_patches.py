"""No patch of SGLang misses in silence."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.patient

# Applies the patches once to learn what they touch, then once without each of those attributes.
EACH_PATCH_WITHOUT_ITS_ATTRIBUTE = """
import os, shutil
from sglang.srt.lora.lora_manager import LoRAManager
from torch.profiler import profile
from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.settings import Settings
from smg_grpc_servicer.sglang.scheduler_process import patch_scheduler
from smg_grpc_servicer.sglang.versions import import_sglang

sgl, instance = import_sglang(), Instance.new(Settings(engine_restarts=1))
os.makedirs(instance.engine_dir)
args = sgl.prepare_server_args(["--model-path", "m", "--enable-lora"])
owners = [each for each in vars(sgl).values() if isinstance(each, (type, type(os)))]
owners += [LoRAManager, profile]
before = [dict(vars(owner)) for owner in owners]
patch_scheduler(sgl, instance, args, 0, "")
patched = [
    (owner, name)
    for owner, originals in zip(owners, before)
    for name, value in vars(owner).items()
    if not name.startswith("__") and value is not originals.get(name)
]
for owner, name in patched:
    homes = [each for each in getattr(owner, "__mro__", [owner]) if name in vars(each)]
    kept = [vars(home)[name] for home in homes]
    for home in homes:
        delattr(home, name)
    try:
        patch_scheduler(sgl, instance, args, 0, "")
        print("silent", name)
    except FatalError as error:
        print("refused" if name in str(error) else "unnamed", name)
    for home, value in zip(homes, kept):
        setattr(home, name, value)
shutil.rmtree(instance.runtime_dir)
"""


def test_each_patch_fails_if_its_attribute_is_gone():
    command = [sys.executable, "-c", EACH_PATCH_WITHOUT_ITS_ATTRIBUTE]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert {"refused _SGL_SHM_PREFIX", "refused process_batch_result"} <= set(lines)
    assert {"refused run_batch", "refused update_weights_from_disk"} <= set(lines)
    assert [line for line in lines if not line.startswith("refused ")] == []
