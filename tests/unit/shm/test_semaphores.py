import subprocess
import sys

AFTER_JOBLIB = """
import multiprocessing
from multiprocessing.synchronize import SemLock
from smg_grpc_servicer.shm.semaphores import keep_semaphore_names, name_semaphores_after

name_semaphores_after("0123456789abcdef")
keep_semaphore_names()
SemLock._make_name = staticmethod(lambda: "/loky-1-abc")
context = multiprocessing.get_context("spawn")
for make in (context.Lock, context.RLock, context.BoundedSemaphore):
    print(make()._semlock.name)
"""


def test_a_library_that_renames_semaphores_cannot_hide_them_from_the_sweep():
    names = subprocess.check_output([sys.executable, "-c", AFTER_JOBLIB], text=True).split()
    assert [name.split("-")[0] for name in names] == ["/smg_0123456789abcdef"] * 3
