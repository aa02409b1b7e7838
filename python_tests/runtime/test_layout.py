"""Python's structs are csrc's: the same names, types and offsets, by the compiler's account."""

import importlib
import re
import subprocess
from pathlib import Path

import pytest

from devices import ROOT
from mlafuse.fusions.window_projections.launch import InputParams
from mlafuse.runtime.layout import layout_of
from mlafuse.runtime.library import Stream

ENTRY = re.compile(r"^MLAFUSE_ENTRY\(\w+, (\w+)\)", re.MULTILINE)
UNITS = [unit for unit in sorted(ROOT.glob("csrc/*/*.cu")) if ENTRY.search(unit.read_text())]
CONDITIONS = {
    "P": "std::is_pointer_v<{0}>",
    "q": "sizeof({0}) == 8 && !std::is_floating_point_v<{0}>",
    "i": "sizeof({0}) == 4 && (std::is_integral_v<{0}> || std::is_enum_v<{0}>)",
    "f": "std::is_same_v<{0}, float>",
}


def claims(kind, name):
    layout = layout_of(kind)
    yield f"sizeof({name}) == {layout.format.size}"
    for field in layout.fields:
        yield f"offsetof({name}, {field.name}) == {field.offset}"
        yield CONDITIONS[field.code].format(f"decltype(std::declval<{name}>().{field.name})")


def complaints(unit, *structs):
    lines = ["#include <cstddef>", "#include <utility>", f'#include "{unit}"']
    lines += ["using namespace mlafuse;"]
    lines += [
        f'static_assert({claim}, "{claim}");' for struct in structs for claim in claims(*struct)
    ]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    command += [f"-I{Path(__file__).parents[1] / 'support/emulation'}"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True).stderr


def params_of(unit):
    launch = importlib.import_module(f"mlafuse.fusions.{unit.parent.name}.launch")
    return launch.Params, ENTRY.search(unit.read_text())[1]


@pytest.mark.parametrize("unit", UNITS, ids=lambda unit: unit.stem)
def test_every_field_is_where_the_kernel_reads_it(unit):
    assert complaints(unit, params_of(unit), (Stream, "Stream")) == ""


def test_so_is_every_field_of_a_units_second_entry():
    unit = ROOT / "csrc/window_projections/window_projections.cu"
    assert complaints(unit, (InputParams, "InputProjections")) == ""


def test_two_fields_that_trade_places_are_noticed():
    unit = ROOT / "csrc/concat_k/concat_k.cu"
    kind, name = params_of(unit)
    fields = list(kind.__annotations__.items())
    swapped = type("Swapped", (), {"__annotations__": dict(fields[:-2] + fields[:-3:-1])})
    assert "offsetof(ConcatK, rope_width)" in complaints(unit, (swapped, name))
