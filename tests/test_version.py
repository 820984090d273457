import runpy
import shutil
import subprocess

import pytest

from headrace import version


def git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()


def copy_into(project):
    (project / "src/headrace").mkdir(parents=True)
    return shutil.copy(version.__file__, project / "src/headrace")


@pytest.fixture
def repository(tmp_path):
    git(tmp_path, "init", "-q")
    (tmp_path / "notes").write_text("one")
    git(tmp_path, "add", "notes")
    git(tmp_path, "commit", "-qm", "Begin")
    git(tmp_path, "tag", "-am", "A release", "v1")
    return tmp_path


def test_a_checkout_gives_its_commit_and_says_if_it_differs(repository):
    commit = runpy.run_path(copy_into(repository))["commit"]
    head = git(repository, "rev-parse", "HEAD")[:7]
    assert commit() == head
    assert commit.__globals__["full_commit"]() == git(repository, "rev-parse", "HEAD")
    (repository / "notes").write_text("another")
    assert commit() == f"{head}-dirty"


def test_an_enclosing_repository_is_not_taken_for_ours(repository):
    assert runpy.run_path(copy_into(repository / "vendored"))["commit"]() == "unknown"


def test_a_built_package_gives_its_stamp(repository):
    module = copy_into(repository)
    (repository / "src/headrace/commit.txt").write_text("abc1234" + "5" * 33 + "\n")
    assert runpy.run_path(module)["commit"]() == "abc1234"
