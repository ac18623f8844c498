"""The examples in docstrings and in the manual run."""

import doctest
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest

import jaxgemm

ROOT = pathlib.Path(__file__).parent.parent
FUNCTIONS = [name for name in jaxgemm.__all__ if name.islower() or name == "BlockSparse"]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring(name):
    if name == "interpret" and jax.__version_info__ < (0, 11):
        pytest.skip("the interpreter needs JAX 0.11")
    names = {"jax": jax, "jnp": jnp, "jaxgemm": jaxgemm}
    test = doctest.DocTestParser().get_doctest(getattr(jaxgemm, name).__doc__, names, name, None, None)
    with jax.default_device(jax.devices("cpu")[0]):
        failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    """A page's blocks form one program, with asserts of its own."""
    program = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert" in program
    with jax.default_device(jax.devices("cpu")[0]):
        exec(program, {})
