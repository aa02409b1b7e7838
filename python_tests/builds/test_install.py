"""Installing beside a host, in each way and away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from build_cache import built_once

ROOT = Path(__file__).parents[2]
NO_COMPILER = {"CUDA_HOME": os.devnull, "ROCM_PATH": os.devnull}
GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
HOSTS = [pytest.param(host, marks=getattr(pytest.mark, host)) for host in GROUPS]
FIND = """
import json, sys
from importlib.metadata import distributions, entry_points
[plugin] = entry_points(group=sys.argv[1], name="mlafuse")
own = sorted({found.name for found in distributions(path=[sys.argv[2]])} - {"pip", "setuptools"})
print(json.dumps([sys.modules[plugin.load().__module__].__file__, own]))
"""


def run(*command, cwd=None, check=True, **variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, **pipes)
    assert (done.returncode == 0) == check, done.stdout[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the checkout's files, with nothing built in it."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no clone")
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit = "git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"
    for command in ("git", "init"), ("git", "add", "."), commit:
        run(*command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(source):
    """The sdist, and the wheel that is built from it. The other host's run finds both."""

    def build(folder):
        variables = {"TORCH_CUDA_ARCH_LIST": "9.0", "ROCM_PATH": os.devnull}
        run(sys.executable, "-m", "build", "--outdir", folder, source, **variables)

    folder = built_once("dist", inputs=run("git", "write-tree", cwd=source), build=build)
    return {kind: next(folder.glob(f"*.{kind}")) for kind in ("whl", "gz")}


@pytest.fixture
def venv(tmp_path):
    """An environment that has all of this one's packages but mlafuse."""
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    (tmp_path / "host").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "mlafuse" not in entry.name:
            (tmp_path / "host" / entry.name).symlink_to(entry)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "host.pth").write_text(str(tmp_path / "host"))
    return tmp_path / "venv/bin", packages


def checked(venv, host):
    """What `mlafuse check` prints, once the host finds the plugin and nothing else was added."""
    programs, packages = venv
    found = run(programs / "python", "-c", FIND, GROUPS[host], packages, cwd=packages.parent)
    file, installed = json.loads(found)
    assert Path(file).is_relative_to(packages) and installed == ["mlafuse"]
    assert (packages / f"mlafuse/hosts/{host}/fingerprints.json").is_file()
    return run(programs / "mlafuse", "check", cwd=packages.parent)


@pytest.mark.parametrize("host", HOSTS)
def test_one_wheel_serves_the_torch_of_each_host(venv, dist, host):
    run(venv[0] / "pip", "install", dist["whl"])
    expected = "Native library: sm90" if shutil.which("nvcc") else "without nvcc"
    assert expected in checked(venv, host)


@pytest.mark.vllm
@pytest.mark.parametrize("way", ["sdist", "git"])
def test_without_a_compiler_it_installs_and_says_so(venv, source, dist, way):
    what = dist["gz"] if way == "sdist" else f"git+{source.as_uri()}"
    output = run(venv[0] / "pip", "install", "--verbose", "--no-cache-dir", what, **NO_COMPILER)
    assert "found no nvcc or hipcc" in output
    report = checked(venv, "vllm")
    assert "without nvcc" in report
    assert "slower and has no decode_attention, decode_prologue" in report
    # The cure builds again over what is installed, and does not succeed in silence.
    [cure] = re.findall(r"source folder: (.*)", report)
    path = os.pathsep.join([str(venv[0]), os.environ["PATH"]])
    output = run("sh", "-c", cure, cwd=source, check=False, PATH=path, **NO_COMPILER)
    assert "Set CUDA_HOME or ROCM_PATH" in output


@pytest.mark.vllm
@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_with_a_compiler_a_failed_build_is_an_error(venv, source, tmp_path):
    broken = shutil.copytree(source, tmp_path / "broken")
    (broken / "csrc/common/library.cu").write_text("#error planted\n")
    output = run(venv[0] / "pip", "install", broken, check=False, TORCH_CUDA_ARCH_LIST="9.0")
    assert "planted" in output and not list(venv[1].glob("mlafuse*"))
