import pytest
from smg_grpc_proto.generated import sglang_scheduler_pb2 as pb

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.limits.preferred import check_preferred, parse_preferred
from smg_grpc_servicer.worker.validation import validate_generate
from tests.scripted.engine import scripted_facts

PREFERRED = {
    "top_p": 0.5,
    "top_k": 7,
    "repetition_penalty": 1.5,
    "max_new_tokens": 9,
    "stop": ["x"],
    "stop_token_ids": [3],
    "logit_bias": {"4": 2.0},
    "stream_interval": 5,
    "custom_params": {"a": 1},
    "ebnf": 'root ::= "a"',
}


def work(preferred, is_warmup=False, **sampling):
    facts = scripted_facts(preferred_sampling=parse_preferred(preferred).SerializeToString())
    request = pb.GenerateRequest(tokenized={"input_ids": [1]}, sampling_params=sampling)
    return validate_generate(request, facts, 1 << 20, is_warmup=is_warmup)


def test_each_unset_field_takes_the_preferred_value():
    filled = work(PREFERRED | {"n": 2})
    assert ({name: filled.sampling[name] for name in PREFERRED}, filled.samples) == (PREFERRED, 2)
    assert work({"stop": "end"}).sampling["stop"] == ["end"]


def test_a_requests_own_values_win_whole():
    own = {"top_p": 1, "top_k": -1, "repetition_penalty": 1, "max_new_tokens": 0, "regex": "b"}
    own |= {"stop": ["y"], "stop_token_ids": [5], "logit_bias": {"6": 1}, "stream_interval": 1}
    own |= {"custom_params": {"b": 2}, "n": 1}
    assert work(PREFERRED | {"n": 2, "temperature": 0.7, "min_p": 0.1}, **own) == work({}, **own)


def test_the_warm_up_takes_none():
    assert work(PREFERRED, is_warmup=True) == work({})


@pytest.mark.parametrize(
    ("preferred", "error"),
    [
        ({"frequency_penalty": 1}, "cannot set frequency_penalty, since no request can leave it"),
        ({"ignore_eos": True}, "cannot set ignore_eos"),
        ({"top-p": 1}, "It takes temperature, min_p, top_p,"),
        ({"top_k": "many"}, "top_k"),
        ({"top_p": 7}, "--preferred-sampling-params: top_p must be"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids"),
        ({"regex": "a", "ebnf": "b"}, "constraint"),
    ],
)
def test_what_cannot_be_honoured_is_refused(preferred, error):
    with pytest.raises(FatalError, match=error):
        check_preferred(parse_preferred(preferred), scripted_facts())
