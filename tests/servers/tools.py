"""Installs the programs that the tests need, and a local Kafka's jars."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

KAFKA_VERSION = "4.4.0"
JAVA_VERSION = 25
_LOG4J_VERSION = "2.26.1"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "heartbeat-orchestrator"
_PACKAGES = {"mvn": "maven", "kcat": "kcat", "pgbouncer": "pgbouncer", "chromium": "chromium"}
_APT = _PACKAGES | {"java": f"openjdk-{JAVA_VERSION}-jre-headless"}
_BREW = _PACKAGES | {"java": "openjdk"}
_JARS = [
    ("org.apache.kafka", "kafka_2.13", KAFKA_VERSION),
    ("org.apache.logging.log4j", "log4j-core", _LOG4J_VERSION),
    ("org.apache.logging.log4j", "log4j-slf4j-impl", _LOG4J_VERSION),
]

os.environ["PATH"] += f"{os.pathsep}/usr/sbin"  # Where Debian puts pgbouncer.


def run(*command: str | Path, **options) -> None:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"`{' '.join(map(str, command))}` failed:\n{result.stdout[-2000:]}{result.stderr[-2000:]}")


def require(*programs: str) -> None:
    if all(map(shutil.which, programs)):
        return
    with _installing():
        missing = [program for program in programs if not shutil.which(program)]
        if not missing:
            return
        if shutil.which("apt-get") and (os.geteuid() == 0 or shutil.which("sudo")):
            sudo = [] if os.geteuid() == 0 else ["sudo"]
            apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=120"]
            run(*apt, "update")
            run(*apt, "install", "--yes", "--no-install-recommends", *(_APT[program] for program in missing))
        elif shutil.which("brew"):
            run("brew", "install", *(_BREW[program] for program in missing))
        else:
            raise RuntimeError(f"The tests need {', '.join(missing)} on the PATH, and cannot install it here.")


def require_java() -> None:
    require("java")
    found = subprocess.check_output(["java", "--version"], text=True).splitlines()[0]
    if int(re.search(r"\d+", found)[0]) < JAVA_VERSION:
        raise RuntimeError(f"The tests' Kafka needs Java {JAVA_VERSION} or newer first on the PATH, not {found}.")


def kafka_classpath() -> str:
    jars = _CACHE / f"kafka-{KAFKA_VERSION}"
    if not jars.exists():
        require_java()
        require("mvn")
        with _installing(), tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            if not jars.exists():
                _download(Path(scratch)).rename(jars)
    return f"{jars}/*"


def _download(folder: Path) -> Path:
    dependencies = "".join(
        f"<dependency><groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version></dependency>"
        for group, name, version in _JARS
    )
    (folder / "pom.xml").write_text(
        "<project><modelVersion>4.0.0</modelVersion><groupId>local</groupId><artifactId>kafka-jars</artifactId>"
        f"<version>1</version><packaging>pom</packaging><dependencies>{dependencies}</dependencies></project>"
    )
    goal = ["dependency:copy-dependencies", "-DoutputDirectory=jars", "-DincludeScope=runtime"]
    run("mvn", "--quiet", "--batch-mode", *goal, cwd=folder)
    return folder / "jars"


@contextlib.contextmanager
def _installing() -> Iterator[None]:
    _CACHE.mkdir(parents=True, exist_ok=True)
    with (_CACHE / "test-tools.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
