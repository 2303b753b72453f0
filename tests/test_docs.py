"""Each page's Python runs as one script, and its links lead somewhere."""

import inspect
import operator
import re

import pytest
from support import ROOT, python_of, run_python

import sparse_linear as sl

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    text = page.read_text()
    if (code := python_of(page)) and page.name != "graphs.md":  # gpu/test_manual.py runs that
        (tmp_path / "page.py").write_text(code)
        run_python("page.py", cwd=tmp_path)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_the_reference_has_every_public_name_and_its_arguments():
    documented = dict(re.findall(r"`sl\.([\w.]+)(\(.*?\))?`", (ROOT / "docs/api.md").read_text()))
    for name in set(sl.__all__) - {"__version__"}:
        member = getattr(sl, name)
        names = [f"{name}.{n}" for n in member.__all__] if inspect.ismodule(member) else [name]
        assert set(names) <= documented.keys()
    for name, arguments in documented.items():
        empty = inspect.Signature.empty
        parameters = inspect.signature(operator.attrgetter(name)(sl)).parameters.values()
        plain = inspect.Signature([p.replace(annotation=empty) for p in parameters])
        assert arguments in ("", str(plain).replace("'", '"'))
