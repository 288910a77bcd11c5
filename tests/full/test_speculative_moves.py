"""A replica that speculates is killed under its streams, behind a relay and the real router."""

from tests.compat.test_speculation import speculating, target
from tests.support.fleet import Fleet
from tests.support.mixed import KINDS, TOKENS, seen
from tests.support.models import decode
from tests.support.readers import Reader, in_background
from tests.support.waiting import wait_until

UNSUPPORTED = {"lora_id", "return_hidden_states"}


def outputs(readers, texts):
    exact = [seen(reader)[0] for reader in readers]
    for complete, _ in (each for samples in exact for each in samples):
        # A move begins a new draft, and what was cached depends on the earlier run.
        for name in ("spec_accepted_tokens", "spec_draft_tokens", "cached_tokens"):
            complete.ClearField(name)
    return exact, [
        "".join(c["text"] for e in each.result(200) for c in e["choices"]) for each in texts
    ]


def test_streams_go_on_with_the_same_tokens(tmp_path):
    def launch(port):
        options = {"port": port, "env": {"OMP_NUM_THREADS": "1"}}
        return speculating(tmp_path, "STANDALONE", "--port", port, **options)

    def start():
        kinds = [kind for kind in KINDS if UNSUPPORTED.isdisjoint(kind)]
        body = {"model": target(), "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        return (
            [Reader(fleet.relay.stream([100 + n, 222], TOKENS, **k)) for n, k in enumerate(kinds)],
            [
                in_background(fleet.router.events, "/v1/completions", prompt=decode([n]), **body)
                for n in range(300, 304)
            ],
        )

    with Fleet(tmp_path, launch) as fleet:
        fleet.open()
        expected = outputs(*start())
        fleet.replicas[0].inject(step_time=0.05)
        readers, texts = start()
        wait_until(lambda: len(readers[0].tokens()) > 10, 60)
        fleet.replicas[0].kill_whole()
        assert outputs(readers, texts) == expected
        wait_until(lambda: fleet.relay.metric("streams_moved_total", cause="lost") >= len(readers))
        assert readers[0].completes()[0].completion_tokens == TOKENS
