"""Seams: the host code that hooks replace, bypass or mirror, and whether it is as recorded.

Each host's folder lists its seams in `seams.py`, and keeps their fingerprints, release by release,
in `fingerprints.json`, which scripts/seams.py writes.
"""

import importlib.metadata
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlafuse.hosts.fingerprints import fingerprint, package_folder
from mlafuse.model.obstacles import Obstacle

Fingerprints = dict[str, str | None]  # by symbol; None for one that must stay absent


def methods_of(owner: str, *methods: str) -> list[str]:
    """These methods of a class, as a seam names them."""
    return [f"{owner}.{method}" for method in methods]


@dataclass(frozen=True)
class Seam:
    """Functions, methods, classes or constants that `fusions` rest on, by module.

    A seam with a `scope` counts only in an engine whose adapter names that scope, such as a kind of
    layer or a back end. `not_in` lists recorded releases whose code here the hooks do not fit.
    """

    fusions: frozenset[str]
    code: Mapping[str, Sequence[str]]
    scope: str | None = None
    not_in: tuple[str, ...] = ()

    @property
    def symbols(self) -> list[str]:
        """Each name as `module:name`."""
        return [f"{module}:{name}" for module, names in self.code.items() for name in names]


@dataclass(frozen=True)
class Host:
    """A host's package, its seams, and the file of their fingerprints."""

    package: str
    seams: Sequence[Seam]
    record: Path

    @property
    def version(self) -> str:
        """The installed release. It is only reported: fingerprints decide."""
        return importlib.metadata.version(self.package)

    def recorded(self) -> dict[str, Fingerprints]:
        """The fingerprints of each release that the hooks were checked against, oldest first."""
        return json.loads(self.record.read_bytes())

    def installed(self, seams: Sequence[Seam], folder: Path | None = None) -> Fingerprints:
        """The fingerprints of `seams` in the installed package, or in a copy at `folder`."""
        folder = folder or package_folder(self.package)
        symbols = sorted({symbol for seam in seams for symbol in seam.symbols})
        return {symbol: fingerprint(folder, symbol) for symbol in symbols}

    def differences(
        self, seams: Sequence[Seam], folder: Path | None = None, in_use: bool = False
    ) -> Iterator[tuple[Seam, str, list[str]]]:
        """Each seam that equals no one release as a whole, the nearest release, and what differs.

        A seam that is `in_use` cannot equal a release which lacked all of it: its code has moved.
        """
        installed, recorded = self.installed(seams, folder), self.recorded()
        for seam in seams:
            differing = {
                release: [
                    symbol for symbol in seam.symbols if known.get(symbol, "") != installed[symbol]
                ]
                for release, known in reversed(recorded.items())
                if release not in seam.not_in
            }
            having = [
                release for release in differing if any(map(recorded[release].get, seam.symbols))
            ]
            nearest = min(
                having if in_use and having else differing,
                key=lambda release: len(differing[release]),
            )
            if differing[nearest]:
                yield seam, nearest, differing[nearest]

    def changed(self, scopes: Collection[str]) -> tuple[Obstacle, ...]:
        """An obstacle for each seam within `scopes` whose installed code is not known."""
        seams = [seam for seam in self.seams if seam.scope is None or seam.scope in scopes]
        return tuple(
            Obstacle(
                f"{', '.join(symbols).replace(':', '.')} in the installed {self.package} "
                f"{self.version} is not the code that mlafuse knows from {release}",
                seam.fusions,
            )
            for seam, release, symbols in self.differences(seams, in_use=True)
        )
