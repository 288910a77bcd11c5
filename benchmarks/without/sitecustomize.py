"""On a benchmark's PYTHONPATH: SIGUSR1 turns off the one trick that a file names, in a worker."""

import os
import signal
import sys
import threading
from pathlib import Path

_originals = {}


def switch(number, frame):
    path = Path(os.environ["WITHOUT"])
    trick = path.read_text()
    corks = sys.modules["smg_grpc_servicer.worker.corks"].Corks
    corks._set = _originals.setdefault("set", corks._set)
    if trick == "corks":
        corks._set = lambda self, corked: None
    stream = sys.modules["smg_grpc_servicer.worker.requests.streams"].Stream
    never_set = property(lambda self: None, lambda self, value: None)
    stream.send_at_once = never_set if trick == "the eager writer" else None
    for thread in set(threading.enumerate()) - {threading.main_thread()}:
        usual = _originals.setdefault(thread, os.sched_getscheduler(thread.native_id))
        policy = os.SCHED_OTHER if trick == "SCHED_BATCH" else usual
        os.sched_setscheduler(thread.native_id, policy, os.sched_param(0))
    path.unlink()


signal.signal(signal.SIGUSR1, switch)
if os.environ.get("WITHOUT_TRIMS"):
    from smg_grpc_servicer.rpc.tuning import HeapTrimmer

    HeapTrimmer.__init__ = HeapTrimmer.trim_if_grown = lambda self: None
