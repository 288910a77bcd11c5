"""The state of /dev/shm, for GetShmNamespace and the metrics."""

from smg_grpc_servicer.proto.status_pb2 import ShmNamespace
from smg_grpc_servicer.shm.images import usage
from smg_grpc_servicer.shm.names import args_segment_name, pid_namespace, shm_namespace_id
from smg_grpc_servicer.shm.sweep import instance_files


def describe_shm(instance_id: str, pid: int, swept: int) -> ShmNamespace:
    size, free = usage()
    return ShmNamespace(
        pid_namespace=pid_namespace(),
        pid=pid,
        args_segment=args_segment_name(pid),
        shm_namespace_id=shm_namespace_id(),
        size_bytes=size,
        free_bytes=free,
        segments_owned=len(instance_files(instance_id)) + 1,
        segments_swept=swept,
    )
