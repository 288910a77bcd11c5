"""One running server: its identity, its settings and where its sockets are."""

import os
import secrets
import tempfile

import msgspec

from smg_grpc_servicer.settings import Settings

# A socket's path is limited to 107 bytes; the runtime directory and a socket's name take 50.
_LONGEST_TEMP_DIR = 57


class Instance(msgspec.Struct, frozen=True):
    # Every file that the server or its schedulers create has this in its name.
    id: str
    settings: Settings
    temp_dir: str

    @classmethod
    def new(cls, settings: Settings) -> "Instance":
        return cls(secrets.token_hex(8), settings, temp_dir())

    @property
    def runtime_dir(self) -> str:
        return os.path.join(self.temp_dir, f"smg-servicer-{self.id}")

    @property
    def supervisor_socket(self) -> str:
        return os.path.join(self.runtime_dir, "supervisor")

    @property
    def manager_socket(self) -> str:
        return os.path.join(self.runtime_dir, "manager")

    @property
    def admin_socket(self) -> str:
        return os.path.join(self.runtime_dir, "admin")

    @property
    def engine_dir(self) -> str:
        """For the files of one engine. A restart empties it."""
        return os.path.join(self.runtime_dir, "engine")

    @property
    def engine_metrics_dir(self) -> str:
        return os.path.join(self.runtime_dir, "metrics")


def temp_dir() -> str:
    preferred = tempfile.gettempdir()
    return preferred if len(os.fsencode(preferred)) <= _LONGEST_TEMP_DIR else "/tmp"
