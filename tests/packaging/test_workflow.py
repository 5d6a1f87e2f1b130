"""What the release workflow assumes of the project, and of itself. `make lint` checks its form."""

import re
import runpy
import shlex

import pytest

import safeops
from build_support.release.toolkits import check_release
from build_support.versions import NEWEST_PYTHON, OLDEST_PYTHON, numbers
from tests.support import ROOT, run_python

WORKFLOW = ROOT / ".github" / "workflows" / "release.yml"


@pytest.fixture(scope="module")
def jobs():
    if not WORKFLOW.exists():
        pytest.skip("the sdist has no workflow")
    return pytest.importorskip("yaml").safe_load(WORKFLOW.read_text())["jobs"]


def command_of(job, **variables):
    """The script that a job runs, and its arguments."""
    lines = [line for step in job["steps"] for line in step.get("run", "").splitlines()]
    (line,) = [line for line in lines if "scripts/" in line]
    _, script, *arguments = shlex.split(re.sub(r"\$(\w+)", lambda name: variables[name[1]], line))
    return [str(ROOT / script), *arguments]


def test_the_right_tag_passes(jobs):
    result = run_python(*command_of(jobs["sdist"], GITHUB_REF_NAME=f"v{safeops.__version__}"))
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("tag", ["v99.0.0", safeops.__version__, f"v{safeops.__version__}rc1"])
def test_another_tag_is_refused(tag, jobs):
    result = run_python(*command_of(jobs["sdist"], GITHUB_REF_NAME=tag))
    assert result.returncode == 1
    assert f"the tag is {tag}," in result.stderr


def test_the_wheel_script_takes_its_arguments(jobs, monkeypatch):
    command = command_of(jobs["wheel"])
    monkeypatch.setattr("sys.argv", command)
    monkeypatch.syspath_prepend(ROOT)  # which undoes the script's own change
    arguments = runpy.run_path(command[0])["parse_arguments"]()
    for release in set(arguments.cuda) - {"cpu"}:
        check_release(release)
    (upload,) = [step for step in jobs["wheel"]["steps"] if "upload-artifact" in step.get("uses", "")]
    assert (ROOT / upload["with"]["path"]).parent == arguments.output


def test_every_supported_python_gets_wheels(jobs):
    minors = range(numbers(OLDEST_PYTHON)[1], numbers(NEWEST_PYTHON)[1] + 1)
    assert jobs["wheel"]["strategy"]["matrix"]["python"] == [f"3.{minor}" for minor in minors]


def test_the_jobs_name_only_what_exists(jobs):
    """Only actionlint, which may be missing, checks `needs` and the keys of a matrix."""
    assert [job.get("needs") for job in jobs.values()] == [None, *list(jobs)[:-1]]
    for job in jobs.values():
        assert set(re.findall(r"matrix\.(\w+)", str(job))) == set(job.get("strategy", {}).get("matrix", ()))
