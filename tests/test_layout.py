"""The rules of the source tree."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = "layers", "parallel", "zoo"
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in sorted((ROOT / package).rglob("*.py"))
}
DECLARED = "layers._core", "parallel._internal"


@functools.cache
def tree(module):
    return ast.parse(SOURCES[module].read_text())


def imports(module):
    """(from where, which name or None), also inside functions."""
    for node in ast.walk(tree(module)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from ((node.module, alias.name) for alias in node.names)


def package_of(module):
    return module.partition(".")[0]


def containing(pattern):
    return [module for module, path in SOURCES.items() if re.search(pattern, path.read_text())]


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("layers", ("parallel", "zoo", "torch.distributed", "transformers")),
        ("parallel", ("zoo", "transformers")),
        ("zoo", ("torch.distributed", "triton", "transformers", "pickle")),
    ],
)
def test_imports_run_one_way(package, forbidden):
    found = [
        f"{module} imports {source}"
        for module in SOURCES
        for source, _ in imports(module)
        if package_of(module) == package and f"{source}.".startswith(tuple(f"{other}." for other in forbidden))
    ]
    assert found == []


def test_other_packages_use_only_what_is_declared_and_all_of_it():
    def names(module):
        nodes = (node for node in tree(module).body if isinstance(node, ast.ImportFrom))
        return {(module, alias.asname or alias.name) for node in nodes for alias in node.names}

    private = {
        (source, name)
        for module in SOURCES
        for source, name in imports(module)
        if package_of(source) in set(PACKAGES) - {package_of(module)} and "._" in f"{source}.{name}"
    }
    assert private == set().union(*map(names, DECLARED))


def test_there_are_no_import_circles():
    def target(source, name):
        return f"{source}.{name}" if f"{source}.{name}" in SOURCES and source not in DECLARED else source

    graph = {module: {target(*each) for each in imports(module)} & SOURCES.keys() for module in SOURCES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_no_lower_package_names_a_higher_one():
    def strings(module):
        return {node.value for node in ast.walk(tree(module)) if isinstance(node, ast.Constant)}

    higher = {"layers": {"parallel", "parallel.", "zoo", "zoo.", "Mesh", "Model"}, "parallel": {"zoo", "zoo.", "Model"}}
    assert [module for module in SOURCES if strings(module) & higher.get(package_of(module), set())] == []


def test_private_torch_interfaces_stay_in_their_folders():
    found = containing(r"\btorch\.(_[A-Za-z]|utils\._|fx\.experimental|distributed\._)")
    assert [module for module in found if not module.startswith(("layers._core.torch.", "parallel._torch."))] == []


def test_context_variables_have_one_home_and_no_object_changes_its_class():
    assert containing(r"ContextVar\(") == ["layers._core.state"]
    assert containing(r"""\.__class__ =|setattr_*\(\w+, ["']__class__""") == []


def test_importing_loads_nothing_slow():
    slow = ("torch._dynamo", "torch._inductor", "torch.distributed.tensor", "datasets", "transformers", "triton")
    code = f"import sys, torch; old = set(sys.modules); import zoo; print([*set({slow}) & set(sys.modules) - old])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, timeout=120).strip() == "[]"


def test_benchmarks_import_each_other_by_their_own_names():
    """Opacus installs a package named `benchmarks`, which hides our folder."""
    texts = {path.name: path.read_text() for path in (ROOT / "benchmarks").glob("*.py")}
    assert [name for name, text in texts.items() if re.search(r"^ *(from|import) benchmarks\b", text, re.M)] == []
