"""What a handler raises to say how its failure should be treated."""

from orchestrator.durations import Duration, in_words, to_seconds


class RetryableError(Exception):
    """Try again, spending an attempt. `after` is how long to wait first."""

    def __init__(self, message: str, after: Duration | None = None) -> None:
        super().__init__(message)
        self.after = None if after is None else to_seconds(after, "RetryableError's after")


class Throttled(RetryableError):
    """What a 429 means, for a vendor that says it otherwise. With a resource, all its users slow down."""


class TerminalError(Exception):
    """Trying again would not help."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


class Snooze(Exception):
    """Come back after `delay`, without spending an attempt."""

    def __init__(self, delay: Duration) -> None:
        self.delay = to_seconds(delay, "Snooze's delay")
        super().__init__(self.delay)

    def __str__(self) -> str:
        return f"Snoozed for {in_words(self.delay)}"
