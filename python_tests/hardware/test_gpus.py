import pytest

from mlafuse.errors import InputError
from mlafuse.formats import Quant
from mlafuse.hardware import GPUS, by_architecture, by_name


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("h200", "sm90"), ("SM_120", "sm120"), ("mi355x", "gfx950"), ("rtx-pro-6000", "sm120")],
)
def test_case_and_punctuation_do_not_matter(name, architecture):
    assert by_name(name).architecture == architecture


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("NVIDIA H100 80GB HBM3", "sm90"),
        ("NVIDIA A100-SXM4-80GB", "sm80"),
        ("NVIDIA A10G", "sm86"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm120"),
        ("AMD Instinct MI300X OAM", "gfx942"),
    ],
)
def test_a_name_may_be_as_the_driver_reports_it(name, architecture):
    assert by_name(name).architecture == architecture


@pytest.mark.parametrize("name", ["H100 or B200", "NVIDIA H1000", "NVIDIA", ""])
def test_a_name_of_two_gpus_or_none_is_refused(name):
    with pytest.raises(InputError, match="--gpu"):
        by_name(name)


def test_no_name_stands_for_two_gpus():
    for gpu in GPUS.values():
        assert {by_name(name) for name in (gpu.architecture, *gpu.products)} == {gpu}


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(InputError, match=r"--gpu.*'H101'.*H100.*gfx942"):
        by_name("H101")


def test_an_unknown_architecture_multiplies_nothing():
    gpu = by_architecture("sm130")
    assert not gpu.known
    assert not any(map(gpu.multiplies, Quant))


def test_fp8_type_fp4_and_wave_width():
    def those(test):
        return " ".join(name for name, gpu in GPUS.items() if test(gpu))

    assert those(lambda gpu: gpu.fp8_dtype == "float8_e4m3fnuz") == "gfx942"
    assert those(lambda gpu: not gpu.fp8_gemm) == "sm80 sm86 gfx90a gfx1100"
    assert those(lambda gpu: gpu.multiplies(Quant.NVFP4)) == "sm100 sm103 sm110 sm120 sm121"
    assert those(lambda gpu: gpu.is_rocm and gpu.multiplies(Quant.MXFP4)) == "gfx950"
    assert those(lambda gpu: gpu.wave_width == 64) == "gfx90a gfx942 gfx950"
