import pytest

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.limits.kv_pool import less_the_decode_reserve


def test_a_decode_server_needs_room_for_a_prompt_and_a_token_beside_its_reserve():
    assert less_the_decode_reserve(514, 512) == 2
    with pytest.raises(FatalError, match=r"room for 513 tokens.*--num-reserved-decode-tokens"):
        less_the_decode_reserve(513, 512)
