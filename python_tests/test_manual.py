"""The manual's commands that need no GPU run as they are printed, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from configs import cache_as, fp8, model
from mlafuse.fusions import Fusion
from mlafuse.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
HUB_ID = "deepseek-ai/DeepSeek-V3"


def blocks(language):
    fenced = re.compile(f"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return sorted(block for text in PAGES.values() for block in fenced.findall(text))


LINES = [line for block in blocks("sh") for line in block.splitlines()]


def shell(command, folder, **environment):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | environment
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("line", [line for line in LINES if line.startswith("mlafuse explain")])
def test_explain(line, tmp_path):
    cache_as(HUB_ID, tmp_path, model(fp8()))
    output = shell(line.replace("MODEL", HUB_ID), tmp_path, HF_HUB_CACHE=str(tmp_path))
    assert all(fusion in output for fusion in ("rope_store", "q_norm_quant"))


def test_check(tmp_path):
    [line] = {line.split("#")[0].strip() for line in LINES if line.startswith("mlafuse check")}
    assert "fused" in shell(line, tmp_path)


@pytest.mark.parametrize(
    "line",
    [line for line in LINES if re.match("mlafuse (bench|compare)|python benchmarks/", line)],
)
def test_a_command_for_the_gpu_has_the_flags_shown(line):
    command = line.split("#")[0].split()
    usage = shell(" ".join([*command[:2], "--help"]), ROOT)
    assert all(flag in usage for flag in ["usage", *(it for it in command if it.startswith("--"))])


@pytest.mark.parametrize("code", [code for code in blocks("python") if code.startswith("import")])
def test_python(code):
    names = {}
    exec(code, names)
    assert any(hasattr(value, "shape") for value in names.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", PAGES[page]):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ]


def test_every_setting_and_fusion_is_documented():
    settings = PAGES[ROOT / "docs/settings.md"]
    assert all(f"`MLAFUSE_{name.upper()}`" in settings for name in vars(Settings()))
    models = PAGES[ROOT / "docs/models.md"]
    assert all(f"`{fusion}`" in models for fusion in Fusion)
