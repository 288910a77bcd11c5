"""Makes `torch_native` read a sliding layer's keys where they were written.

Such layers have a pool of their own. The backend writes to it by that pool's slots, and reads it by
the main pool's, which are the same only until the first window moves on.
"""

from types import SimpleNamespace
from typing import Any

from smg_grpc_servicer.sglang.patches.patching import wrap


class _Slots:
    """Stands in for the table of each request's slots."""

    def __init__(self, backend: Any, layer: Any) -> None:
        self._table, self._ids = backend.req_to_token_pool.req_to_token, backend.runner_ids
        self._pool = backend.kv_layers.route(layer.layer_id).sub_pool

    def __getitem__(self, index: Any) -> Any:
        return self._ids.ids_in(self._pool, self._table[index].long())


def read_windows_from_their_pool() -> None:
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    def translated(
        attend: Any, backend: Any, q: Any, k: Any, v: Any, layer: Any, *args: Any, **options: Any
    ) -> Any:
        requests = backend.req_to_token_pool
        backend.req_to_token_pool = SimpleNamespace(req_to_token=_Slots(backend, layer))
        try:
            return attend(backend, q, k, v, layer, *args, **options)
        finally:
            backend.req_to_token_pool = requests

    for name in ("forward_extend", "forward_decode"):
        wrap(TorchNativeAttnBackend, name)(translated)
