import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest


def test_no_import_cycle_passes_through_a_package_init():
    """import-linter's acyclic_siblings does not compare a package with its own modules."""
    graph = pytest.importorskip("grimp").build_graph("hf_cflat", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    imports["hf_cflat"] = set()  # Its exports load on first use.
    TopologicalSorter(imports).prepare()


def test_importing_formats_loads_neither_torch_nor_matplotlib():
    root = Path(__file__).parents[1]
    modules = [f"hf_cflat.formats.{path.stem}" for path in root.glob("hf_cflat/formats/[!_]*.py")]
    code = f"import sys, {', '.join(modules)}; print({{'torch', 'matplotlib'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=root) == "set()\n"
