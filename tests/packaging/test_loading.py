"""Which binding an import takes, and building one for a torch that has none."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
import torch

from safeops._loading import cache, compiler, recipe
from safeops._loading.installation import BINDING_NAME, FOLDER
from tests.packaging import stand_in

RELEASE, NIGHTLY = "a" * 40, "b" * 40
IMPORT = "import safeops._C; print(safeops._C.__file__)"
COMPILING = "safeops: compiling its binding to torch"
NO_COMPILER = {"CXX": "no-such-compiler"}
with_the_real_one_too = pytest.mark.parametrize(
    "site", ["stand-in", pytest.param("real", marks=pytest.mark.slow)], indirect=True
)


class Site:
    """An installed safeops, and a user with a home and a temporary folder."""

    def __init__(self, root):
        self.root, self.lib, self.home, self.temporary = root, root / "safeops" / "_lib", root / "home", root / "tmp"
        self.cache = self.home / ".cache" / "safeops" / "bindings"
        self.home.mkdir()
        self.temporary.mkdir()

    def declare(self, name=f"torch2.12/{BINDING_NAME}", source="first"):
        manifest = {"source": source, "bindings": {name: {RELEASE: "2.12.1"}}}
        (self.lib / "manifest.json").write_text(json.dumps(manifest))
        return self.lib / name

    def install_binding(self, *flags):
        binding, sources = self.declare(), list(self.lib.glob("csrc/torch/**/*.cpp"))
        binding.parent.mkdir()
        self.link(binding, *sources, f"-I{sysconfig.get_path('include')}", self.lib / "libsafeops.so", *flags)
        return binding

    def link(self, output, *arguments):
        subprocess.run(["c++", "-shared", "-fPIC", f"-I{self.lib}/csrc", *arguments, "-o", output], check=True)

    def pretend_torch(self, version, commit):
        (self.root / "torch.py").write_text(stand_in.TORCH.format(version, commit))

    def start(self, *arguments, wrapper=(), **changes):
        unwanted = ("XDG_CACHE_HOME", "SAFEOPS_CACHE_DIR")
        environment = {name: value for name, value in os.environ.items() if name not in unwanted}
        environment |= {"HOME": str(self.home), "TMPDIR": str(self.temporary), "PYTHONPATH": str(self.root), **changes}
        command = [*wrapper, sys.executable, *(arguments or ["-c", IMPORT])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.root, env=environment, start_new_session=True, **pipes)

    def run(self, *arguments, **options):
        return finish(self.start(*arguments, **options))


def finish(process):
    try:
        output = process.communicate(timeout=1800)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    assert "undefined symbol" not in output[1]
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def binding_of(result):
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.splitlines()[0])


@pytest.fixture
def site(request, tmp_path):
    """Its only binding is for a torch that does not exist."""
    site = Site(tmp_path)
    if getattr(request, "param", None) == "real":
        shutil.copytree(FOLDER.parent, site.lib.parent, ignore=shutil.ignore_patterns("_C.*"))
    else:
        stand_in.write_package(site.lib.parent)
        stand_in.write_sources(site.lib / "csrc")
        site.link(site.lib / "libsafeops.so", site.lib / "csrc/core/answer.cpp", "-Wl,-soname,libsafeops.so")
    site.declare()
    return site


@pytest.fixture
def obeying_permissions():
    """What to start a process with so that it cannot write to a read-only folder."""
    if os.geteuid() != 0:
        return []
    wrapper = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if not shutil.which("setpriv") or subprocess.run([*wrapper, "true"], check=False).returncode != 0:
        pytest.skip("root writes anywhere, unless setpriv takes that right away")
    return wrapper


@pytest.mark.parametrize("version", ["2.12.1", "2.12.1+cpu", "2.12.1+cu126"])
def test_every_build_of_a_verified_release_needs_no_compiler(version, site):
    installed = site.install_binding()
    site.pretend_torch(version, RELEASE)
    result = site.run("-c", f"{IMPORT}; print(safeops._C.ANSWER)", **NO_COMPILER)
    assert (result.stdout, result.stderr) == (f"{installed}\n42\n", "")
    assert list(site.home.iterdir()) == []


@pytest.mark.parametrize(("version", "commit"), [("2.12.1", NIGHTLY), ("2.12.1", "Unknown"), ("2.15.0", NIGHTLY)])
def test_another_torch_never_gets_that_binding(version, commit, site):
    site.install_binding()
    site.pretend_torch(version, commit)
    result = site.run(**NO_COMPILER)
    assert result.returncode == 1
    assert f"no binding for torch {version} (commit {commit[:10]}), only for the releases 2.12.1" in result.stderr


def test_a_debug_build_or_one_with_no_commit_is_a_release_of_its_own(monkeypatch):
    monkeypatch.setattr(torch.version, "git_version", RELEASE)
    monkeypatch.setattr(torch.version, "debug", False)
    releases = [recipe.release_of(torch)]
    monkeypatch.setattr(torch.version, "debug", True)
    releases.append(recipe.release_of(torch))
    monkeypatch.setattr(torch.version, "debug", False)
    monkeypatch.setattr(torch.version, "git_version", "Unknown")
    for version in ("2.12.0", "2.12.1"):
        monkeypatch.setattr(torch, "__version__", version)
        releases.append(recipe.release_of(torch))
    assert (releases[0], len(set(releases))) == (RELEASE, 4)


def test_a_vendors_build_that_lacks_a_symbol_gets_its_own_binding(site):
    (site.root / "more.cpp").write_text("int patched_away(); int more() { return patched_away(); }")
    site.install_binding(site.root / "more.cpp", *recipe.LINK_FLAGS)
    script = f"import torch; torch.version.git_version, torch.version.debug = {RELEASE!r}, False; {IMPORT}"
    result = site.run("-c", script)
    assert binding_of(result).is_relative_to(site.cache)
    assert "the installed binding does not fit this build of torch" in result.stderr


def test_a_binding_for_another_python_is_not_tried(site):
    site.declare("torch2.12/_C.cpython-39-x86_64-linux-gnu.so")
    site.pretend_torch("2.12.1", RELEASE)
    assert "was built for another Python" in site.run(**NO_COMPILER).stderr


def test_a_damaged_binding_is_named(site):
    site.install_binding().write_text("junk")
    site.pretend_torch("2.12.1", RELEASE)
    assert f"{BINDING_NAME}: file too short\nThe file may be damaged" in site.run().stderr


@with_the_real_one_too
def test_eight_imports_at_once_build_once(site):
    results = [finish(process) for process in [site.start() for _ in range(8)]]
    (binding,) = {binding_of(result) for result in results}
    assert binding.is_relative_to(site.cache)
    assert sum(COMPILING in result.stderr for result in results) == 1
    assert sorted(path.name for path in binding.parent.iterdir()) == [BINDING_NAME, "build.log", "lock"]

    later = site.run(**NO_COMPILER)
    assert (binding_of(later), "safeops" in later.stderr) == (binding, False)


@with_the_real_one_too
def test_a_killed_build_holds_up_nobody(site):
    stuck, started = site.root / "stuck-g++", site.root / "started"
    stuck.write_text(f'#!/bin/sh\ncase "$*" in *" -c "*) echo $$ >> {started}; exec sleep 600;; esac\nexec c++ "$@"\n')
    stuck.chmod(0o755)
    victim = site.start(CXX=str(stuck), MAX_JOBS="1")
    try:
        while not (started.exists() and started.read_text()):
            assert victim.poll() is None, victim.stderr.read()
            time.sleep(0.05)
        (abandoned,) = site.cache.glob("*/building-*")
        waiter = site.start()
        assert any("waiting for another process" in line for line in waiter.stderr)
        victim.kill()  # as the OOM killer does: its compiler runs on
        assert binding_of(finish(waiter)).parent == abandoned.parent
        assert not abandoned.exists()
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
        victim.communicate()
        for pid in started.read_text().split():  # ninja gives each command a process group
            os.kill(int(pid), signal.SIGKILL)


@with_the_real_one_too
def test_with_a_read_only_home_it_builds_in_the_temporary_folder(site, obeying_permissions):
    site.home.chmod(0o555)
    binding = binding_of(site.run(wrapper=obeying_permissions))
    assert binding.is_relative_to(site.temporary / f"safeops-{os.getuid()}")
    assert binding_of(site.run(wrapper=obeying_permissions, **NO_COMPILER)) == binding


@pytest.mark.parametrize("name", ["ccache", "c++"])
def test_a_compiler_cache_that_cannot_write_does_not_stop_the_build(name, site):
    cache = site.root / "bin" / name
    cache.parent.mkdir()
    real = f'PATH={shlex.quote(os.environ["PATH"])} exec c++ "$@"'
    passes_on = f'[ -n "$CCACHE_DISABLE" ] && {real}' if name == "c++" else ""
    cache.write_text(f"#!/bin/sh\n{passes_on}\necho 'ccache: error: Permission denied'; exit 1\n")
    cache.chmod(0o755)
    assert binding_of(site.run(PATH=f"{cache.parent}:{os.environ['PATH']}")).is_relative_to(site.cache)


def test_with_nowhere_to_write_it_says_what_to_do(site, obeying_permissions):
    site.pretend_torch("2.15.0", NIGHTLY)
    site.home.chmod(0o555)
    taken = site.temporary / f"safeops-{os.getuid()}"
    taken.mkdir()
    taken.chmod(0o777)  # so that anyone could have put code there
    result = site.run(wrapper=obeying_permissions)
    assert "ImportError: safeops must compile" in result.stderr
    assert "Set SAFEOPS_CACHE_DIR to a folder" in result.stderr
    assert f"{site.cache}: Permission denied" in result.stderr
    assert list(taken.iterdir()) == []


@with_the_real_one_too
def test_with_no_compiler_it_says_what_to_do(site):
    result = site.run(PATH=str(site.temporary), CXX="c++")
    assert result.returncode == 1
    for advice in ("There is no C++ compiler", "apt install g++", "`safeops build`", "install torch 2.12.1"):
        assert advice in result.stderr
    assert COMPILING not in result.stderr


@pytest.mark.parametrize(("present", "advice"), [([], "pip install ninja"), (["ninja"], "apt install python3-dev")])
def test_other_missing_tools_are_named(present, advice, tmp_path, monkeypatch):
    for name in ("c++", *present):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: str(tmp_path))
    with pytest.raises(compiler.BuildError, match=advice):
        compiler.require_tools()


@pytest.mark.parametrize(
    ("source", "shown"),
    [("#error torch has changed", "error: #error torch has changed"), ("int gone(); int op() { return gone(); }", "")],
    ids=["does not compile", "does not load"],
)
def test_a_failed_build_names_its_log_and_is_not_cached(source, shown, site):
    (site.lib / "csrc/torch/ops/op.cpp").write_text(source)
    result = site.run()
    (entry,) = site.cache.iterdir()
    assert f"The whole output is in {entry / 'build.log'}" in result.stderr
    assert shown in result.stderr
    assert sorted(path.name for path in entry.iterdir()) == ["build.log", "lock"]


def test_the_build_command_prepares_an_image(site, obeying_permissions):
    image = {"SAFEOPS_CACHE_DIR": str(site.root / "image")}
    unactivated = os.pathsep.join({str(Path(shutil.which(name)).parent) for name in ("c++", "sh")})
    built = site.run("-m", "safeops", "build", PATH=unactivated, **image)
    binding = binding_of(built)
    assert binding.is_relative_to(site.root / "image")
    assert "built from source and cached, because it has no binding for torch" in built.stdout
    for folder in (binding.parent, binding.parent.parent):
        folder.chmod(0o555)
    assert binding_of(site.run(wrapper=obeying_permissions, **image, **NO_COMPILER)) == binding

    binding.write_text("junk")
    assert f"Delete {binding.parent} to have it built again" in site.run(**image).stderr
    site.declare(source="second")  # another version of safeops
    assert "There is no C++ compiler" in site.run(**image, **NO_COMPILER).stderr


def test_a_child_of_safeops_run_can_build(site):
    with (site.root / "safeops" / "__init__.py").open("a") as package:
        package.write("import sys\nif hasattr(sys.meta_path[0], 'safeops_request'): print('guarded')")
    request = json.dumps({"options": {}, "eager": False, "home": str(site.root)})
    startup = f"{site.root / 'safeops' / '_run' / 'startup'}{os.pathsep}{site.root}"
    result = site.run("-c", "import torch", SAFEOPS_RUN=request, PYTHONPATH=startup)
    assert (result.stdout, result.stderr.count(COMPILING)) == ("guarded\n", 1)


def test_a_file_system_without_locks_builds_and_leaves_the_other_builds_alone(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "no locks")

    def build(folder, log):
        (folder / "_C.so").write_text("built")
        return folder / "_C.so"

    monkeypatch.setattr(cache.fcntl, "flock", refuse)
    monkeypatch.setattr(compiler, "build", build)
    (tmp_path / "building-elsewhere").mkdir()
    assert cache._build_once(tmp_path, "").read_text() == "built"
    assert (tmp_path / "building-elsewhere").exists()
