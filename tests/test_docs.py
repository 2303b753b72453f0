"""The manual's code runs and its links lead somewhere, and every public name is documented."""

import doctest
import functools
import inspect
import operator
import re
import types

import pytest
import torch
from support import ROOT, TORCHSCRIPT, python_of, run_python

import sparse_linear as sl
import sparse_linear.sklearn

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a heavy package, or a new process.
SLOW = {*(page.name for page in PAGES[1:]), "sl.export.to_mlir", "sl.export.to_onnx"}


def public_names(module, prefix):
    for name in module.__all__:
        if inspect.ismodule(member := getattr(module, name)):
            yield from public_names(member, f"{prefix}.{name}")
        elif callable(member):
            yield f"{prefix}.{name}", member


PUBLIC = dict([*public_names(sl, "sl"), *public_names(sparse_linear.sklearn, "sl.sklearn")])


def cases(names):
    marks = {name: [pytest.mark.slow] for name in SLOW}
    marks["integrations.md"].append(TORCHSCRIPT)  # PyTorch Geometric needs it
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


SCRIPTS = {p.name: code for p in PAGES if (code := python_of(p))}


@pytest.mark.parametrize("page", cases(SCRIPTS))
def test_a_page_runs_as_one_script(page, tmp_path):
    (tmp_path / "page.py").write_text(SCRIPTS[page])
    run_python("page.py", cwd=tmp_path)


def test_the_manual_is_short_and_the_readme_lists_it():
    pages = PAGES[1:]
    assert len(pages) <= 14
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= 18_000
    assert all(f"(docs/{page.name})" in PAGES[0].read_text("utf-8") for page in pages)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{target.name}#{anchor}"


def test_the_reference_has_every_public_name_and_its_arguments():
    text = (ROOT / "docs/api.md").read_text("utf-8").replace("`SparseMLP", "`sl.sklearn.SparseMLP")
    documented = dict(re.findall(r"`(sl\.[\w.]+)(\(.*?\))?`", text))
    assert PUBLIC.keys() <= documented.keys()
    for name, arguments in documented.items():
        empty = inspect.Signature.empty
        parameters = inspect.signature(operator.attrgetter(name[3:])(sl)).parameters.values()
        plain = inspect.Signature([p.replace(annotation=empty) for p in parameters])
        assert arguments in ("", str(plain).replace("'", '"'))


def arguments_left_out(function, owner=sl):
    """A docstring may name an argument, or say that it has those of another function."""
    text = inspect.getdoc(function).partition("Example:")[0]
    parameters = dict(inspect.signature(function).parameters)
    named = {"self", *re.findall(r"^ +(\w+): ", text, re.MULTILINE), *re.findall(r"`(\w+)`", text)}
    if found := re.search(r"arguments\s+(?:are\s+those\s+)?of\s+`([\w.]+)`", text):
        home = types.SimpleNamespace(torch=torch, nn=torch.nn) if "." in found[1] else owner
        named |= {
            "args",
            "kwargs",
            *inspect.signature(operator.attrgetter(found[1])(home)).parameters,
        }
    return parameters.keys() - named


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_every_argument_and_has_an_example(name):
    assert arguments_left_out(PUBLIC[name]) == set()
    assert ">>> " in PUBLIC[name].__doc__.partition("Example:")[2]
    assert "+SKIP" not in PUBLIC[name].__doc__


def own_members(cls):
    """Without overrides of PyTorch's and scikit-learn's methods, whose docstrings still hold."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("sparse_linear")]
    theirs = {name for base in cls.__mro__ if base not in ours for name in vars(base)} - {"forward"}
    kinds = (types.FunctionType, classmethod, staticmethod, property, functools.cached_property)
    names = {n for base in ours for n, member in vars(base).items() if isinstance(member, kinds)}
    return sorted(name for name in names - theirs if not name.startswith("_"))


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isclass(PUBLIC[name])])
def test_every_method_has_a_docstring_that_names_its_arguments(name):
    for method in own_members(cls := PUBLIC[name]):
        assert (member := getattr(cls, method)).__doc__, method
        assert not callable(member) or arguments_left_out(member, cls) == set(), method


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # the exporters'
@pytest.mark.parametrize("name", cases(PUBLIC))
def test_an_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"sl": sl, "torch": torch, PUBLIC[name].__name__: PUBLIC[name]}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, None)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.attempted > 0
    assert not result.failed, "".join(report)
