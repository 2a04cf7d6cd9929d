"""The demo, installed outside the checkout.

To stay cheap, the fresh environment links to the declared dependencies as they are installed here, and to no others.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from orchestrator import Settings
from tests.processes import Processes

ROOT = Path(__file__).parents[2]
PACKAGES = {"orchestrator": ROOT / "orchestrator", "orchestrator_events": ROOT / "events" / "orchestrator_events"}

pytestmark = pytest.mark.timeout(600)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed, so that what git ignores is missing as it would be for a user."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("orchestrator", "events"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "-m", "Copy")):
        run(*git, *arguments, cwd=folder)
    return folder


def link_dependencies(package, site, extras=()):
    for requirement in map(Requirement, package.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            dependency = distribution(requirement.name)
            for top in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(dependency.locate_file(top))
            link_dependencies(dependency, site, requirement.extras)


def files_in(folder):
    return {file.relative_to(folder) for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc"}


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_the_installed_demo_runs(repository, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, repository)
        (target,) = tmp_path.glob("*.whl")
    else:
        target = f"git+{repository.as_uri()}"
    home = tmp_path / "fresh venv"
    venv.create(home, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", "--no-deps", target)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    link_dependencies(Distribution.at(*site.glob("heartbeat_orchestrator-*.dist-info")), site)

    for name in PACKAGES:
        assert Path("py.typed") in files_in(site / name)
        assert files_in(site / name) == files_in(repository / PACKAGES[name].relative_to(ROOT))
    assert list(site.glob("orchestrator/store/migrations/*.sql")) and files_in(site / "orchestrator/console/static")

    with Processes(Settings(), tmp_path, {"PYTHONPATH": ""}) as installed:
        demo = await installed.run("demo", "--accounts", 800, program=[str(home / "bin" / "orchestrator")])
    assert "798 succeeded, 2 failed" in demo.stdout and str(site) in demo.stdout
