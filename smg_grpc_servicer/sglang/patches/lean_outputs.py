"""Leaves out of a scheduler's output what only SGLang's detokenizer would read.

On 0.5.x that is several objects for each request at each step, which both ends have to pickle.
"""

from typing import Any

from smg_grpc_servicer.sglang.patches.patching import wrap
from smg_grpc_servicer.sglang.seam import Sglang

# Each version has some of these.
_UNREAD = (
    *("decoded_texts", "decode_ids", "read_offsets", "detokenize_headers", "http_worker_ipcs"),
    *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim", "weight_versions"),
)


def send_only_what_we_read(sgl: Sglang) -> None:
    # The other encoding checks each field's type.
    if not sgl.envs.SGLANG_USE_PICKLE_IPC.get():
        return
    fields = sgl.BatchTokenIDOutput.__struct_fields__
    unread = [name for name in _UNREAD if name in fields]

    @wrap(sgl.SenderWrapper, "send_output")
    def lean(send: Any, sender: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        if type(output) is sgl.BatchTokenIDOutput:
            for name in unread:
                setattr(output, name, None)
            if "output_ids" in fields and output.output_ids:
                # An array takes many times as long to pickle.
                output.output_ids = list(map(list, output.output_ids))
        return send(sender, output, *args, **kwargs)
