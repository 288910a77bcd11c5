"""What our patches add to each decode step on a GPU."""

import pytest

KERNELS = ["amax", "nan_to_num", "nan_to_num", "sub", "_to_copy", "_to_copy", "masked_fill_"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"sampling": {"temperature": 0.7, "top_p": 0.9, "n": 2}, "return_logprob": True}],
    ids=["greedy", "sampled"],
)
def test_seven_kernels_a_copy_and_a_wait_for_the_step_before(server, tmp_path, fields):
    listed = tmp_path / "operations"
    with server.fault(lists_our_operations_in=str(listed)):
        server.generate(tokens=8, **fields)
    steps = [each.splitlines() for each in listed.read_text().split("# ")[1:]]
    # After the last step there is none to overlap with.
    decodes = [lines for mode, *lines in steps[:-1] if mode == "DECODE"]
    assert len(decodes) >= 6
    expected = [f"kernel {name}" for name in KERNELS]
    expected += ["copy to the host", "wait for an event of 1 step before"]
    for lines in decodes:
        assert sorted(lines) == sorted(expected)
