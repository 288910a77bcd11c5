"""On a server's PYTHONPATH: a worker notes each use of its tricks in the file that $USES names."""

import os
import sys

if "smg_grpc_servicer.worker" in sys.orig_argv:
    from smg_grpc_servicer.worker.corks import Corks
    from smg_grpc_servicer.worker.eager_writer import EagerWriter

    uses = open(os.environ["USES"], "a", buffering=1)  # noqa: SIM115
    start, cork = EagerWriter.start, Corks._set

    def noted_start(writer, message):
        print("eager", file=uses)
        start(writer, message)

    def noted_cork(corks, corked):
        if corked and any(corks._sockets.values()):
            print("cork", file=uses)
        cork(corks, corked)

    EagerWriter.start, Corks._set = noted_start, noted_cork
