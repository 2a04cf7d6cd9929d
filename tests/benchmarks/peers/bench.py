"""Run peers x workloads x repeats. Prints one JSON line per measurement, then the medians."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import uuid
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import servers
from settings import COMMON, PEERS, WORKLOADS, settings_for

SERVERS = {"redis": servers.redis_server, "temporal": servers.temporal_server}


def emit(**line):
    print(json.dumps(line), flush=True)


def setting(text):
    key, value = text.split("=", 1)
    with contextlib.suppress(ValueError):
        value = json.loads(value)
    return key, value


def load(path):
    """Adds an outside adapter's peers, and puts its folder on every process's import path."""
    sys.path.insert(1, str(path.parent))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(path.parent), os.environ.get("PYTHONPATH")]))
    os.environ["PEERS_JOB"] = json.dumps({"dsn": "", "workload": "", "settings": COMMON, "trace": os.devnull})
    module = importlib.import_module(path.stem) if path.is_file() else sys.exit(f"no such file: {path}")
    if getattr(module, "__file__", None) != str(path):
        sys.exit(f"rename {path}: another module is called {path.stem}")
    PEERS.update({name: peer | {"adapter": path.stem} for name, peer in module.PEERS.items()})
    return module


def measure(job, dsn, pg_pid, tmp):
    """One measurement: its own database, Redis or Temporal server, worker process and client process."""
    name = f"peers_{uuid.uuid4().hex[:12]}"
    with contextlib.ExitStack() as stack:
        admin = stack.enter_context(psycopg.connect(dsn, autocommit=True))
        admin.execute(f"CREATE DATABASE {name}")
        stack.callback(admin.execute, f"DROP DATABASE {name} WITH (FORCE)")
        if delay := int(job["settings"]["commit_delay_us"]):  # imitates a slower WAL flush
            admin.execute(f"ALTER DATABASE {name} SET commit_delay = {delay}")
            admin.execute(f"ALTER DATABASE {name} SET commit_siblings = 0")
        job = {**job, "dsn": urlsplit(dsn)._replace(path=f"/{name}").geturl(), "pg_pid": pg_pid}
        job["trace"] = str(tmp / f"{name}.trace")
        job["server_pids"] = list(job.get("server_pids", []))
        if server := PEERS[job["peer"]].get("server"):
            job[server], pid = stack.enter_context(SERVERS[server](tmp))
            job["server_pids"].append(pid)
        job["adapter"] = PEERS[job["peer"]]["adapter"]
        env = {k: v for k, v in os.environ.items() if not k.startswith(("DBOS", "CELERY", "PGQUEUER", "TEMPORAL"))}
        env["PEERS_JOB"] = json.dumps(job)
        proc = subprocess.Popen(
            [sys.executable, "measure.py"], cwd=Path(__file__).parent, env=env, stdout=subprocess.PIPE
        )
        stack.callback(proc.wait)
        stack.callback(proc.send_signal, signal.SIGINT)  # does nothing once it has ended
        out, _ = proc.communicate()
        return json.loads(out) if proc.returncode == 0 else {"verified": False, "error": "see stderr"}


def main():
    cli = argparse.ArgumentParser(prog="run", description=__doc__)
    cli.add_argument("--peer", action="append", help=f"repeatable; default all: {', '.join(PEERS)}")
    cli.add_argument("--peer-file", type=Path, metavar="PATH", help="an outside adapter; see adapters/__init__.py")
    cli.add_argument("--workload", action="append", choices=WORKLOADS, help="repeatable; default all")
    cli.add_argument("--scale", type=float, default=1.0, help="multiplies each workload's size")
    cli.add_argument("--repeats", type=int, default=3)
    cli.add_argument("--dsn", help="postgresql:// URL of a running server; the role needs CREATEDB")
    cli.add_argument(
        "--set", action="append", type=setting, default=[], metavar="KEY=VALUE", help="override a value in settings.py"
    )
    args = cli.parse_args()
    outside = load(args.peer_file.resolve()) if args.peer_file else None
    if not shutil.which("temporal"):
        print("leaving out temporal: its CLI is not on PATH and could not be installed", file=sys.stderr)
        del PEERS["temporal"]
    peers, workloads = args.peer or list(PEERS), args.workload or list(WORKLOADS)
    if unknown := set(peers) - set(PEERS):
        cli.error(f"no peer {', '.join(sorted(unknown))}; choose from {', '.join(PEERS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    results = defaultdict(list)
    with contextlib.ExitStack() as stack:
        parent = os.environ.get("TMPDIR", "/var/tmp")  # not /tmp, which may be in memory
        tmp = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="peers-", dir=parent))).resolve()
        dsn, pg_pid = (args.dsn, None) if args.dsn else stack.enter_context(servers.postgres(tmp))
        with psycopg.connect(dsn) as db:
            pg = {k: db.execute(f"SHOW {k}").fetchone()[0] for k in ("server_version", "fsync", "synchronous_commit")}
        packages = [
            "asyncpg",
            "psycopg",
            "uvloop",
            "dbos",
            "pgqueuer",
            "procrastinate",
            "celery",
            "taskiq",
            "taskiq-redis",
            "temporalio",
        ]
        versions = {p: importlib.metadata.version(p) for p in packages}
        if "temporal" in peers:
            versions["temporal"] = subprocess.check_output(["temporal", "--version"], text=True).strip()
        emit(
            kind="machine",
            arch=platform.machine(),
            cores=os.cpu_count(),
            python=platform.python_version(),
            postgres=pg,
            fdatasync_us=servers.fdatasync_us(tmp) if pg_pid else None,
            versions=versions,
        )
        services = {}
        if hasattr(outside, "services") and outside.PEERS.keys() & peers:
            services = dict.fromkeys(outside.PEERS, stack.enter_context(outside.services()))
        for repeat in range(args.repeats):  # interleaved, so that a noisy minute hits every peer
            for workload in workloads:
                for peer in peers:
                    settings = settings_for(peer, workload) | dict(args.set)
                    job = {
                        "peer": peer,
                        "workload": workload,
                        "scale": args.scale * settings["scale"],
                        "settings": settings,
                    }
                    result = measure(services.get(peer, {}) | job, dsn, pg_pid, tmp)
                    results[peer, workload].append(result)
                    emit(kind="measurement", repeat=repeat, **job, **result)

    for (peer, workload), rows in results.items():
        if all(r["verified"] for r in rows):
            medians = {
                k: round(statistics.median(r[k] for r in rows), 3)
                for k, v in rows[0].items()
                if type(v) in (int, float)
            }
            values = [r["value"] for r in rows]
            emit(
                kind="median",
                peer=peer,
                workload=workload,
                unit=rows[0]["unit"],
                **medians,
                min=min(values),
                max=max(values),
            )
    return 0 if all(r["verified"] for rows in results.values() for r in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
