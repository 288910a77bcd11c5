"""Real schedulers with injected faults. The plug-ins are in tests/plugins/faults."""

import contextlib
import json
import secrets
from pathlib import Path

from tests.support.server import ROOT, Server

PLUGINS = ROOT / "tests" / "plugins"


class FaultyServer(Server):
    """`always` holds throughout, as `{"fixed_logits": True, "step_time": 0.02}` does."""

    def __init__(self, directory, *flags, always=None, env=None, plugins=(), **options):
        self._script = Path(directory, f"faults-{secrets.token_hex(4)}.json")
        self._always = always or {}
        self.inject()
        search = ":".join(map(str, (ROOT, *(PLUGINS / name for name in ("faults", *plugins)))))
        env = {"PYTHONPATH": search, "FAULTS": str(self._script), **(env or {})}
        super().__init__(directory, *flags, env=env, **options)

    def inject(self, **faults):
        draft = self._script.with_suffix(".draft")
        draft.write_text(json.dumps(self._always | faults))
        draft.replace(self._script)

    @contextlib.contextmanager
    def fault(self, **faults):
        self.inject(**faults)
        try:
            yield
        finally:
            self.inject()


def steps_of_trials(listed):
    """From a `lists_batches_in` file that begins before a crash: how many steps the trials had,
    with their blanks, and for how many suspects."""
    batches = [line.split() for line in Path(listed).read_text().splitlines()]
    replays = [at for at, ids in enumerate(batches) if any(rid[0] == "t" for rid in ids)]
    first_blank = batches[replays[0] - 1]
    trials = [
        ids for ids in batches[batches.index(first_blank) : replays[-1] + 1] if ids[0][0] != "H"
    ]
    assert {rid[0] for ids in trials for rid in ids} == {"t", "w"}
    return len(trials), len({rid for ids in trials for rid in ids if rid[0] == "t"})
