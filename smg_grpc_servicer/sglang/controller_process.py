"""What runs in the data-parallel controller's process around SGLang's own entry point."""

from dataclasses import dataclass
from typing import Any

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.manager.importing import resume_collections
from smg_grpc_servicer.sglang.patches.crashes import CrashReporter
from smg_grpc_servicer.sglang.patches.load_samples import leave_collecting_to_the_front_end

CONTROLLER_NAME = "data-parallel controller"


@dataclass
class ControllerMain:
    instance: Instance

    def __call__(self, **arguments: Any) -> None:
        from sglang.srt.managers import data_parallel_controller, load_snapshot

        resume_collections()
        leave_collecting_to_the_front_end(load_snapshot)
        CrashReporter(self.instance, CONTROLLER_NAME).listen_to(data_parallel_controller.__name__)
        data_parallel_controller.run_data_parallel_controller_process(**arguments)
