"""A restart's step, as the log and `status` tell it."""

from smg_grpc_servicer.proto.status_pb2 import RecoveryStatus


def describe_step(recovery: RecoveryStatus) -> str:
    if recovery.step == "trials":
        return f"trials (suspects left: {recovery.suspects_untried})"
    if recovery.step_usual_seconds >= 1:
        return f"{recovery.step}, which should take about {recovery.step_usual_seconds:.0f} s"
    return recovery.step
