"""Every setting. Field `foo_bar` is read from `ORCHESTRATOR_FOO_BAR`."""

import os
import re
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self

from orchestrator.durations import to_seconds
from orchestrator.errors import InvalidInput

Seconds = float
_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True, kw_only=True)
class Settings:
    database_url: str | None = field(default=None, repr=False)
    database_connections: int = 10
    database_timeout: Seconds = 30.0
    pgbouncer: bool = False
    namespace: str = "orchestrator"

    kafka_servers: str | None = None
    kafka_security_protocol: str = "PLAINTEXT"
    kafka_ca_file: str | None = None
    kafka_cert_file: str | None = None
    kafka_key_file: str | None = None
    kafka_key_password: str | None = field(default=None, repr=False)
    kafka_sasl_mechanism: str = "PLAIN"
    kafka_username: str | None = None
    kafka_password: str | None = field(default=None, repr=False)
    kafka_token_provider: str | None = None  # `module:attribute` of a function that returns an OAUTHBEARER token
    kafka_send_timeout: Seconds = 20.0
    # The rest apply when a topic is created.
    kafka_partitions: int = 0  # 0: eight for a work topic, four for status and commands
    kafka_replication: int = 0  # 0: three, or every broker of a smaller cluster
    kafka_commands_retention: Seconds = 7 * 86400.0
    kafka_status_retention: Seconds = 7 * 86400.0
    kafka_dead_letter_retention: Seconds = 30 * 86400.0
    kafka_work_retention: Seconds = 86400.0
    kafka_heartbeat_retention: Seconds = 3600.0

    heartbeat: Seconds = 1.0
    lease: Seconds = 15.0
    job_grace: Seconds = 20.0
    shutdown_grace: Seconds = 20.0
    max_depth: int = 50
    max_scheduled_runs: int = 100
    retention: Seconds = 30 * 86400.0

    webhooks: str | None = None

    console_token: str | None = field(default=None, repr=False)
    console_read_token: str | None = field(default=None, repr=False)
    console_hosts: str | None = None

    log_level: str = "info"
    log_format: str | None = None
    tracing: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?!pg_)[a-z][a-z0-9_-]{0,39}", self.namespace):
            raise InvalidInput(
                f"ORCHESTRATOR_NAMESPACE is {self.namespace!r}. Use up to 40 lower-case letters, digits, '_' or '-', "
                "starting with a letter."
            )
        for name in ("heartbeat", "lease", "database_timeout", "database_connections", "max_scheduled_runs"):
            if getattr(self, name) <= 0:
                raise InvalidInput(f"ORCHESTRATOR_{name.upper()} must be greater than zero.")

    @classmethod
    def from_environment(cls, **overrides: Any) -> Self:
        """An empty variable counts as unset, and so does an override of None."""
        values = {}
        for setting in fields(cls):
            variable = f"ORCHESTRATOR_{setting.name.upper()}"
            if text := os.environ.get(variable, "").strip():
                values[setting.name] = _parse(setting, variable, text)
        return cls(**values | {name: value for name, value in overrides.items() if value is not None})


def _parse(setting: Field[Any], variable: str, text: str) -> Any:
    if setting.type is Seconds:
        return to_seconds(text, variable)
    if setting.type is bool:
        if text.lower() not in _BOOLEANS:
            raise InvalidInput(f"{variable} is {text!r}. Use 'true' or 'false'.")
        return _BOOLEANS[text.lower()]
    if setting.type is int:
        if not re.fullmatch(r"-?\d+", text):
            raise InvalidInput(f"{variable} is {text!r}. Use a whole number.")
        return int(text)
    return text
