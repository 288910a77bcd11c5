"""The signals that ask a server to end. systemd sends them to each of its processes."""

import signal

ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def leave_ending_to_the_supervisor() -> None:
    """For this process and all that it starts. The supervisor ends them once it has drained."""
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # Some of SGLang's modules put handlers of their own in place of that.
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
