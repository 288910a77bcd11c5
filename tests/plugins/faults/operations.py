"""Lists what our patches ask of torch in a real scheduler, which they take for a GPU's."""

import sys

from faults import script

_WAIT_FOR_THE_DEVICE = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__index__")


def _is_asked_by_us():
    frame = sys._getframe(1)
    while (module := frame.f_globals["__name__"]) == __name__ or module.startswith("torch"):
        frame = frame.f_back
    return module.startswith("smg_grpc_servicer.")


def list_our_operations():
    import torch
    from sglang.srt.managers.scheduler import Scheduler
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    path, steps = None, 0

    def note(line):
        if path and _is_asked_by_us():
            with open(path, "a") as lines:
                print(line, file=lines)

    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if not operation.is_view:
                note(f"kernel {operation.overloadpacket.__name__}")
            return operation(*args, **kwargs or {})

    class Transfers(TorchFunctionMode):
        """A CPU does nothing for these, so they never reach the dispatcher."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            if name == "to" and "cpu" in map(str, (*args[1:], *kwargs.values())):
                note("copy to the host" if kwargs.get("non_blocking") else "sync to")
                copy = args[0].view_as(args[0])
                copy.is_on_the_host = True
                return copy
            if name in _WAIT_FOR_THE_DEVICE and not hasattr(args[0], "is_on_the_host"):
                note(f"sync {name}")
            return function(*args, **kwargs)

    def record(event, stream=None):
        event.step = steps

    def wait(event):
        note(f"wait for an event of {steps - getattr(event, 'step', steps)} step before")

    modes, run = (Kernels(), Transfers()), Scheduler.run_batch

    def watch_and_run(scheduler, batch, *args, **kwargs):
        nonlocal path, steps
        wanted, steps = script().get("lists_our_operations_in"), steps + 1
        if wanted and not path:
            torch.Tensor.is_cpu = property(lambda tensor: not _is_asked_by_us())
            torch.cpu.Event.record, torch.cpu.Event.synchronize = record, wait
            torch.cpu.synchronize = lambda *device: note("sync synchronize")
            for mode in modes:
                mode.__enter__()
        elif path and not wanted:
            del torch.Tensor.is_cpu
            for mode in modes:
                mode.__exit__(None, None, None)
        if path := wanted:
            with open(path, "a") as lines:
                print(f"# {batch.forward_mode.name}", file=lines)
        return run(scheduler, batch, *args, **kwargs)

    Scheduler.run_batch = watch_and_run
