"""A copy of an installed host in which one method does something else, as a later release's may."""

import ast
import os

from mlafuse.hosts.fingerprints import package_folder


def with_changed_method(root, symbol, statement):
    """The environment in which `module:Class.method` begins with `statement`.

    The copy under `root` is made of links, but for that one file.
    """
    module, _, name = symbol.partition(":")
    package, *path = f"{module.replace('.', '/')}.py".split("/")
    source, copy = package_folder(package), root / package
    for part in path:
        copy.mkdir(parents=True)
        for entry in source.iterdir():
            if entry.name not in (part, "__pycache__"):
                (copy / entry.name).symlink_to(entry)
        source, copy = source / part, copy / part
    found = tree = ast.parse(source.read_bytes())
    for part in name.split("."):
        [found] = [node for node in found.body if getattr(node, "name", None) == part]
    found.body[:0] = ast.parse(statement).body
    copy.write_text(ast.unparse(tree))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.getenv("PYTHONPATH")]))}
