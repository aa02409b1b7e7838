"""A copy of an installed host in which one method does something else, as a later release's may."""

import ast
import os
import shutil

from mlafuse.hosts.fingerprints import package_folder


def with_changed_method(root, symbol, statement):
    """The environment in which `module:Class.method` begins with `statement`.

    The copy under `root` is made of links, but for that one file.
    """
    module, _, name = symbol.partition(":")
    package, (owner, method) = module.partition(".")[0], name.split(".")
    shutil.copytree(package_folder(package), root / package, copy_function=os.symlink)
    file = root / f"{module.replace('.', '/')}.py"
    tree = ast.parse(file.read_bytes())
    [home] = [each for each in tree.body if getattr(each, "name", None) == owner]
    [function] = [each for each in home.body if getattr(each, "name", None) == method]
    function.body[:0] = ast.parse(statement).body
    file.unlink()
    file.write_text(ast.unparse(tree))
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.getenv("PYTHONPATH")]))}
