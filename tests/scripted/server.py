"""A real server in front of scripted schedulers."""

import json
import secrets
from pathlib import Path

from tests.support.server import ROOT, Server
from tests.support.waiting import wait_until

ENGINE = "tests.scripted.engine:launch"


class ScriptedServer(Server):
    """`markers` are "loading", which holds the load until it is removed, and "unloadable"."""

    def __init__(self, directory, *flags, ranks=1, script=None, markers=(), shift=None, **options):
        self.model = Path(directory, f"model-{secrets.token_hex(4)}")
        self.model.mkdir()
        for name in ("journal", *markers):
            (self.model / name).touch()
        if shift is not None:
            # Without a file of weights, there is no weights id.
            (self.model / "shift.safetensors").write_text(str(shift))
        self._scripts = [{} for _ in range(ranks)]
        for rank in range(ranks):
            self._write_script(rank, script or {})
        engine = ["--engine", ENGINE, "--model-path", self.model, "--dp-size", ranks]
        env = {"PYTHONPATH": str(ROOT), **options.pop("env", {})}
        super().__init__(directory, *engine, *flags, env=env, **options)

    def weights(self, shift):
        """A folder for an update. A scheduler that loads it adds `shift` to each token."""
        folder = self.model / f"weights-{shift}"
        folder.mkdir(exist_ok=True)
        path = folder / "shift.safetensors"
        if not path.exists():
            path.write_text(str(shift))
        return str(folder)

    def finish_loading(self):
        (self.model / "loading").unlink()

    def script(self, rank=0, *, wait=True, **changes):
        """Change a rank's behaviour, and return once it has noticed."""
        seen = len(self.journal("script", rank=rank))
        self._write_script(rank, changes)
        if wait:
            wait_until(lambda: len(self.journal("script", rank=rank)) > seen)

    def _write_script(self, rank, changes):
        self._scripts[rank] |= changes
        draft = self.model / f"draft-{secrets.token_hex(4)}"
        draft.write_text(json.dumps(self._scripts[rank]))
        # A scheduler looks for a new inode. The draft's name keeps this one from being reused.
        (self.model / "next").hardlink_to(draft)
        (self.model / "next").replace(self.model / f"script-{rank}.json")

    def journal(self, event=None, prefix="", **fields):
        """What the schedulers have done, in order. `prefix` selects by request id."""
        *lines, _unfinished = (self.model / "journal").read_text().split("\n")
        return [
            entry
            for entry in map(json.loads, lines)
            if event in (None, entry["event"])
            and entry.get("rid", "").startswith(prefix)
            and fields.items() <= entry.items()
        ]

    def client_requests(self, event="request", **fields):
        return self.journal(event, "r", **fields)

    def probes(self, **fields):
        return self.journal("request", "HEALTH_CHECK", **fields)
