"""Match module names against a config's list of names, globs and regular expressions."""

import fnmatch
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Flag, auto

import regex  # type: ignore[import-untyped]

from mlafuse.model.checkpoint.regexes import MAX_LENGTH, compile_bounded, plain_start
from mlafuse.model.fields import Field, excerpt

# Processor seconds for one match, and for all the matches against one list.
_MATCH_SECONDS = 0.25
_LIST_SECONDS = 2.0
# Compiling is slow, so beyond this many a regex is compiled only if it may match.
_CHECKED_AT_ONCE = 200
_WORD = re.compile(r"\w+")


class Style(Flag):
    """The ways in which an entry may match a name, besides being equal to it."""

    EXACT = 0
    SUFFIX = auto()  # the name's last dotted parts
    PATH = auto()  # any run of its dotted parts
    SUBSTRING = auto()
    GLOB = auto()
    REGEX = auto()  # after "re:", anchored at the start


@dataclass(slots=True)
class _Node:
    """Entries by the words they contain, so that a name meets only those that it may match."""

    entries: list[str] = field(default_factory=list)
    children: dict[str, "_Node"] = field(default_factory=dict)

    def add(self, entry: str, words: Iterable[str]) -> None:
        node = self
        for word in words:
            if word not in node.children:
                node.children[word] = _Node()
            node = node.children[word]
        node.entries.append(entry)

    def candidates(self, name: str) -> Iterator[str]:
        nodes = [self]
        for node in nodes:
            yield from node.entries
            nodes += [child for word, child in node.children.items() if word in name]


class Patterns:
    """An ordered list of entries, found at `where`."""

    def __init__(self, where: Field, entries: Iterable[str], style: Style) -> None:
        self._where = where
        self._style = style
        self._order = {entry: index for index, entry in enumerate(dict.fromkeys(entries))}
        self._index = _Node()
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._spent = 0.0
        regexes, globs, substrings = (
            Style.REGEX in style,
            Style.GLOB in style,
            Style.SUBSTRING in style,
        )
        for entry in self._order:
            if regexes and entry.startswith("re:"):
                literal = plain_start(entry[3:])
                if len(self._compiled) < _CHECKED_AT_ONCE:
                    self._matches(entry, "")
            elif substrings or (globs and _is_glob(entry)):
                literal = entry.partition("[")[0]
            else:
                continue
            self._index.add(entry, _WORD.findall(literal[:MAX_LENGTH])[:16])

    def __contains__(self, entry: str) -> bool:
        return entry in self._order

    def first(self, names: Iterable[str], style: Style | None = None) -> str | None:
        """The earliest entry that matches one of `names`. `style` narrows the list's own."""
        style = self._style if style is None else style
        found = (entry for name in names for entry in self._matching(name, style))
        return min(found, key=self._order.__getitem__, default=None) if self._order else None

    def _matching(self, name: str, style: Style) -> list[str]:
        start, spent = time.process_time(), self._spent
        found = [spelling for spelling in _spellings(name, style) if spelling in self._order]
        regexes, globs, substrings = (
            Style.REGEX in style,
            Style.GLOB in style,
            Style.SUBSTRING in style,
        )
        for entry in self._index.candidates(name):
            wild = regexes if entry.startswith("re:") else globs and _is_glob(entry)
            if (substrings and entry in name) or (wild and self._matches(entry, name)):
                found.append(entry)
        self._spent = spent
        self._charge(start)
        return found

    def _matches(self, entry: str, name: str) -> bool:
        start = time.process_time()
        try:
            if entry not in self._compiled:
                # A glob that is too long is refused below, untranslated.
                glob = not entry.startswith("re:") and len(entry) <= MAX_LENGTH
                source = fnmatch.translate(entry) if glob else entry.removeprefix("re:")
                self._compiled[entry] = compile_bounded(source)
            matched = self._compiled[entry].match(name, timeout=_MATCH_SECONDS)
        except (TimeoutError, MemoryError):
            raise self._where.error(f"the pattern {excerpt(entry)!r} takes too long") from None
        except (ValueError, RuntimeError) as error:
            raise self._where.error(f"bad pattern {excerpt(entry)!r}: {error}") from error
        self._charge(start)
        return matched is not None

    def _charge(self, start: float) -> None:
        self._spent += time.process_time() - start
        if self._spent > _LIST_SECONDS:
            raise self._where.error("its patterns together take too long")


def _is_glob(entry: str) -> bool:
    return "*" in entry or "?" in entry or "[" in entry


def _spellings(name: str, style: Style) -> list[str]:
    """Every literal entry that would match `name`."""
    parts = name.split(".")
    count = len(parts)
    if Style.PATH in style:
        runs = [".".join(parts[i:j]) for i in range(count) for j in range(i + 1, count + 1)]
        return runs + [f"{run}." for run in runs]
    if Style.SUFFIX in style:
        return [".".join(parts[i:]) for i in range(count)]
    return [name]
