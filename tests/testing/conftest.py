import gc
import sys

import pytest


@pytest.fixture
def lost_errors(monkeypatch):
    """The exceptions that finalizers raise during the test, not counting those of earlier tests' garbage."""
    gc.collect()
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", lambda lost: errors.append(lost.exc_value))
    return errors
