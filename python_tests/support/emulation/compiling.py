"""Compiles csrc for the CPU. A unit is compiled again only when it or a header of it changes."""

import functools
import subprocess
from pathlib import Path

from build_cache import built_once

HERE = Path(__file__).parent
_FLAGS = "-std=c++17 -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing"


@functools.cache
def compile_library(name, *options):
    """The path of a library of all of csrc. Each set of `options` needs a `name` of its own."""
    command = ["c++", *_FLAGS.split(), *options, f"-I{HERE}", "-xc++"]
    units = sorted(HERE.parents[2].glob("csrc/*/*.cu"))
    objects = [
        _compile_unit(f"{name}-{unit.parent.name}-{unit.stem}", command, unit) for unit in units
    ]

    def link(folder):
        subprocess.run(["c++", "-shared", *objects, "-o", folder / f"lib{name}.so"], check=True)

    return built_once(name, inputs=str(objects), build=link) / f"lib{name}.so"


def _compile_unit(name, command, unit):
    def build(folder):
        subprocess.run([*command, "-c", unit, "-o", folder / "unit.o"], check=True)

    source = subprocess.check_output([*command, "-E", unit], text=True)
    return built_once(name, inputs=f"{command}{source}", build=build) / "unit.o"
