"""A restart's step, as the log and `status` tell it."""

from smg_grpc_servicer.proto.status_pb2 import RecoveryStatus


def describe_step(recovery: RecoveryStatus) -> str:
    if recovery.step == "trials":
        return f"trials, with {recovery.suspects_untried} suspects to go"
    if recovery.step_usual_seconds:
        return f"{recovery.step}, which should take about {recovery.step_usual_seconds:.0f} s"
    return recovery.step
