"""Prints the state diagram of docs/architecture.md, from the table that the supervisor follows."""

from smg_grpc_servicer.health.engine_run import TRANSITIONS


def diagram() -> str:
    lines = [
        f"    {state} --> {following}: {event}"
        for state, events in TRANSITIONS.items()
        for event, following in events.items()
    ]
    return "\n".join(["stateDiagram-v2", f"    [*] --> {next(iter(TRANSITIONS))}", *lines, ""])


if __name__ == "__main__":
    print(diagram(), end="")
