"""The examples in the public docstrings run, and every public function or class that users make has one."""

import doctest
import inspect

import pytest

from tests.test_package import MADE_BY_USERS, public_things


def examples():
    for thing in public_things():
        for test in doctest.DocTestFinder().find(thing, globs={}, module=False):
            if source := "".join(example.source for example in test.examples):
                needs = [getattr(pytest.mark, name) for name in ("ovstage", "torch") if f"import {name}" in source]
                yield pytest.param(test, id=test.name, marks=needs)


@pytest.mark.parametrize("test", list(examples()))
def test_a_docstrings_example_runs(test, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    results = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert not results.failed, "".join(report)


def test_everything_that_users_call_has_an_example():
    called = [thing for thing in public_things() if inspect.isfunction(thing) or thing.__name__ in MADE_BY_USERS]
    assert [thing.__name__ for thing in called if ">>>" not in thing.__doc__] == []
