from types import ModuleType

import pytest

from mlafuse.errors import StartupError
from mlafuse.hosts.patching import Patch, check, install, installed


def counting(original):
    return lambda *args: original(*args) + 1


@pytest.fixture
def host():
    class Host:
        base = 10

        def method(self, x, y=0):
            return self.base + x

        @staticmethod
        def static(x):
            return x

        @classmethod
        def of_class(cls, x):
            return cls.base + x

    return Host


@pytest.mark.parametrize(("name", "expected"), [("method", 12), ("static", 2), ("of_class", 12)])
def test_each_kind_of_method_is_wrapped_once(host, name, expected):
    patch = Patch(host, name, ("x",), counting)
    assert not installed(patch)
    install([patch])
    install([patch])
    assert installed(patch)
    assert getattr(host(), name)(1) == expected


def test_a_function_of_a_module_keeps_its_name():
    module = ModuleType("host")
    module.function = abs
    install([Patch(module, "function", (), counting)])
    assert (module.function(-2), module.function.__name__) == (3, "abs")


def test_patching_an_inherited_method_spares_the_base(host):
    child = type("Child", (host,), {})
    install([Patch(child, "method", ("x",), counting)])
    assert (child().method(1), host().method(1)) == (12, 11)


def test_a_subclass_takes_its_own_patch_over_an_inherited_one(host):
    child = type("Child", (host,), {})
    install([Patch(host, "method", ("x",), counting)])
    install([Patch(child, "method", ("x",), counting)])
    assert child().method(1) == 13


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("missing", (), "there is no function Host.missing"),
        ("base", (), "there is no function Host.base"),
        ("method", ("z",), r"Host.method takes \(self, x, y\), expected z"),
        ("method", ("y", "x"), "expected y, x"),
        ("static", ("x",), "share a target"),
    ],
)
def test_one_bad_patch_leaves_the_host_untouched(host, name, parameters, message):
    before = dict(vars(host))
    with pytest.raises(StartupError, match=message):
        install([Patch(host, "static", ("x",), counting), Patch(host, name, parameters, counting)])
    assert dict(vars(host)) == before


def test_every_fault_is_named(host):
    with pytest.raises(StartupError, match=r"Host\.one; .*Host\.two"):
        check([Patch(host, "one", (), counting), Patch(host, "two", (), counting)])
