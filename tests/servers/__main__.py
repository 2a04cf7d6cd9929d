"""Installs the servers' tools ahead of the suite, where a slow download counts against no test's time limit."""

from .kafka import install_kafka
from .tools import require

install_kafka()
require("pgbouncer", "chromium")
