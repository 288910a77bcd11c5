"""What runs in the data-parallel controller's process around SGLang's own entry point."""

from dataclasses import dataclass
from typing import Any

from smg_grpc_servicer.instance import Instance
from smg_grpc_servicer.sglang import spare_plan
from smg_grpc_servicer.sglang.patches.crashes import CrashReporter
from smg_grpc_servicer.sglang.patches.json_logs import follow_log_format
from smg_grpc_servicer.sglang.patches.load_samples import leave_collecting_to_the_front_end
from smg_grpc_servicer.sglang.patches.patching import replace, wrap
from smg_grpc_servicer.standby.importing import resume_collections
from smg_grpc_servicer.standby.spares import Spares, own_spares

CONTROLLER_NAME = "data-parallel controller"


@dataclass
class ControllerMain:
    instance: Instance

    def __call__(self, **arguments: Any) -> None:
        from sglang.srt.managers import data_parallel_controller, load_snapshot

        resume_collections()
        follow_log_format(self.instance.settings, CONTROLLER_NAME)
        leave_collecting_to_the_front_end(load_snapshot)
        self._use_spares(data_parallel_controller)
        CrashReporter(self.instance, CONTROLLER_NAME).listen_to(data_parallel_controller.__name__)
        data_parallel_controller.run_data_parallel_controller_process(**arguments)

    def _use_spares(self, module: Any) -> None:
        spares = own_spares() or Spares([], spare_plan.preload, self.instance.runtime_dir)
        replace(module, "mp", spares.in_place_of_multiprocessing(lambda target: "scheduler"))

        @wrap(module.DataParallelController, "__init__")
        def then_finish(start: Any, *args: Any, **kwargs: Any) -> None:
            start(*args, **kwargs)
            spare_plan.finish_starting(self.instance, spares, "controller")
