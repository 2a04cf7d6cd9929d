"""The private PostgreSQL, with real servers, signals and users."""

import asyncio
import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import psutil
import pytest

from orchestrator.embedded import binaries, download
from orchestrator.embedded.account import Account
from orchestrator.embedded.discovery import running_database_url
from orchestrator.embedded.postgres import private_postgres
from orchestrator.errors import Conflict, OrchestratorError
from tests.waiting import until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

# Owns a database until interrupted, and uses it once more on the way out. It can become another user first.
OWNER = """
import asyncio, asyncpg, os, pathlib, signal, sys
from orchestrator.embedded.postgres import private_postgres

async def farewell(url):
    connection = await asyncpg.connect(url)
    await connection.execute("CREATE TABLE farewell AS SELECT 'said' AS word")

signal.signal(signal.SIGINT, signal.default_int_handler)
if len(sys.argv) > 2:
    os.setgroups([]), os.setgid(int(sys.argv[2])), os.setuid(int(sys.argv[2]))
with private_postgres(pathlib.Path(sys.argv[1])) as url:
    try:
        print("ready", flush=True)
        sys.stdin.read()
    except KeyboardInterrupt:
        asyncio.run(farewell(url))
"""


async def query(url: str, sql: str):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


@contextlib.contextmanager
def owner(folder: Path, *uid: str, **options) -> Iterator[psutil.Popen]:
    command = [sys.executable, "-c", OWNER, folder, *uid]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen(command, text=True, start_new_session=True, **pipes, **options) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


def alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return tmp_path / ".orchestrator"


@pytest.fixture
def public_folder() -> Iterator[Path]:
    """Unlike `tmp_path`, one that other users can enter."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


async def test_keeps_its_data_in_a_deep_closed_path_with_spaces(tmp_path):
    tmp_path.chmod(0o700)
    folder = tmp_path.joinpath('it\'s "my" $project é', *["deep " * 20] * 6, ".orchestrator")
    assert running_database_url(folder) is None
    with private_postgres(folder) as url:
        assert running_database_url(folder) == url
        assert await query(url, "SHOW fsync") == "on"
        await query(url, "CREATE TABLE kept AS SELECT 'é' AS value")
    assert running_database_url(folder) is None
    with private_postgres(folder) as url:
        assert await query(url, "SELECT value FROM kept") == "é"


async def test_a_second_start_is_refused_and_harms_nothing(folder):
    with private_postgres(folder) as url:
        with pytest.raises(Conflict, match="already running"), private_postgres(folder):
            pass
        assert await query(running_database_url(folder), "SELECT 1") == 1
        assert running_database_url(folder) == url


async def test_the_password_is_needed_and_shows_nowhere(tmp_path, folder, caplog):
    caplog.set_level("DEBUG")
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    with private_postgres(folder) as url:
        password = urlsplit(url).password
        with pytest.raises(asyncpg.InvalidPasswordError):
            await query(url.replace(password, "wrong"), "SELECT 1")
        assert await query(url, "SHOW listen_addresses") == "127.0.0.1"
        assert await query(url, "SHOW unix_socket_directories") == ""
        commands = str([child.as_dict(["cmdline"]) for child in psutil.Process().children()])
        assert "listen_addresses" in commands
        assert password not in commands
        assert subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path) == b""
    assert password not in (folder / "postgres.log").read_text() + caplog.text


async def test_ctrl_c_reaches_us_first_and_leaves_nothing(folder):
    with owner(folder) as process:
        family = process.children(recursive=True)
        assert process.pid not in {os.getpgid(child.pid) for child in process.children()}
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 0
    assert alive(family) == []
    with private_postgres(folder) as url:
        assert await query(url, "SELECT word FROM farewell") == "said"


@pytest.mark.parametrize("victims", ["owner", "owner and watcher", "everything"])
async def test_starts_again_after_kill_9(folder, victims):
    with owner(folder) as process:
        await query(running_database_url(folder), "CREATE TABLE kept AS SELECT 7 AS value")
        family = process.children(recursive=True)
        watcher = [child for child in process.children() if "watcher" in child.cmdline()]
        for victim in {"owner": [], "owner and watcher": watcher, "everything": family}[victims]:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        process.kill()
    assert running_database_url(folder) is None
    if victims == "owner":
        await until(lambda: not alive(family), message="PostgreSQL ends with its owner")
    with private_postgres(folder) as url:
        assert await query(url, "SELECT value FROM kept") == 7
        await until(lambda: not alive(family))


async def test_starts_when_a_stranger_has_the_dead_servers_pid(folder):
    """As happens when a container restarts."""
    pid_file = folder / "postgres" / "postmaster.pid"
    with private_postgres(folder):
        _, *rest = pid_file.read_text().splitlines(keepends=True)
    account = Account.for_data(pid_file.parent)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, **account.process_options()) as stranger:
        pid_file.write_text("".join([f"{stranger.pid}\n", *rest]))
        os.chown(pid_file, account.uid, -1)
        with private_postgres(folder) as url:
            assert await query(url, "SELECT 1") == 1
        assert stranger.poll() is None


async def test_outlives_the_thread_that_started_it(folder):
    with contextlib.ExitStack() as stack:
        url = await asyncio.to_thread(asyncio.run, asyncio.to_thread(stack.enter_context, private_postgres(folder)))
        assert await query(url, "SELECT 1") == 1


@needs_root
async def test_root_needs_no_postgres_user_and_shuts_others_out(public_folder, monkeypatch):
    users = [user for user in pwd.getpwall() if user.pw_name != "postgres"]
    monkeypatch.setattr(pwd, "getpwall", lambda: users)
    folder = public_folder / ".orchestrator"
    folder.mkdir(0o755)
    (public_folder / "open").write_text("for all")
    (public_folder / "open").chmod(0o644)
    with private_postgres(folder) as url:
        assert await query(url, "SELECT 1") == 1
        assert (folder / "postgres").owner() == "nobody"
        for user in ("daemon", "nobody"):
            assert subprocess.check_output(["cat", public_folder / "open"], user=user) == b"for all"
            for name in ("password", "database-url", "postgres.log", "postgres/PG_VERSION"):
                attempt = subprocess.run(["cat", folder / name], user=user, capture_output=True, env={"LC_ALL": "C"})
                assert b"Permission denied" in attempt.stderr


@needs_root
async def test_a_plain_user_runs_it_and_root_can_continue(public_folder):
    user = pwd.getpwnam("daemon")
    os.chown(public_folder, user.pw_uid, user.pw_gid)
    folder = public_folder / ".orchestrator"
    with owner(folder, str(user.pw_uid)) as process:
        assert {child.username() for child in process.children()} == {"daemon"}
        await query(running_database_url(folder), "CREATE TABLE kept AS SELECT 7 AS value")
    with private_postgres(folder) as url:
        assert await query(url, "SELECT value FROM kept") == 7
    assert {path.owner() for path in folder.rglob("*")} == {"daemon"}


async def test_downloads_postgres_and_stays_with_the_version_that_wrote_the_data(folder, monkeypatch, public_folder):
    monkeypatch.setattr(download, "cache_folder", lambda: public_folder / "a cache")
    with monkeypatch.context() as bare_machine:
        bare_machine.setattr(binaries, "_candidates", lambda: iter(()))
        with private_postgres(folder) as url:
            await query(url, "CREATE TABLE kept AS SELECT 7 AS value")
    assert (public_folder / "a cache" / f"postgresql-{binaries.DOWNLOADED}" / "bin" / "postgres").exists()
    with private_postgres(folder) as url:
        assert (await query(url, "SHOW server_version")).startswith(f"{binaries.DOWNLOADED}.")
        assert await query(url, "SELECT value FROM kept") == 7


def test_picks_the_newest_usable_version_unless_the_data_names_one(public_folder, monkeypatch):
    for version in (13, 14, 16):
        program = public_folder / str(version) / "postgres"
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\necho 'postgres (PostgreSQL) {version}.2'\n")
        for path in (program, program.parent):
            path.chmod(0o755)
    monkeypatch.setattr(binaries, "_candidates", public_folder.iterdir)
    account = Account.for_data(public_folder / "data")
    assert binaries.find_binaries(account).name == "16"
    assert binaries.find_binaries(account, 14).name == "14"


def test_a_failed_download_says_what_to_install(folder, public_folder, monkeypatch):
    monkeypatch.setattr(binaries, "_candidates", lambda: iter(()))
    monkeypatch.setattr(download, "cache_folder", lambda: public_folder / "a cache")
    # Without certificates the download fails before it connects anywhere.
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    monkeypatch.setenv("SSL_CERT_DIR", str(public_folder))
    with pytest.raises(OrchestratorError, match=r"14 or newer.*apt install") as raised, private_postgres(folder):
        pass
    assert "\n" not in str(raised.value)


def test_damage_gets_a_clear_error(folder):
    with private_postgres(folder):
        pass
    shutil.rmtree(folder / "postgres" / "global")
    with pytest.raises(OrchestratorError, match=r"did not start.*pg_control"), private_postgres(folder):
        pass
    (folder / "password").unlink()
    with pytest.raises(OrchestratorError, match="password is missing"), private_postgres(folder):
        pass
    with pytest.raises(OrchestratorError, match="Cannot keep a database"), private_postgres(folder / ".gitignore"):
        pass


def test_discovery_imports_no_third_party_package():
    script = "import sys; a = set(sys.modules); import orchestrator.embedded.discovery; print(*set(sys.modules) - a)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"orchestrator"}
