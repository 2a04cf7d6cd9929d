from dataclasses import replace

import pytest

from tests.browser.jobs import Jobs


@pytest.fixture
def jobs():
    return Jobs()


@pytest.fixture
def settings(settings):
    """Some tests end with a page under way."""
    return replace(settings, shutdown_grace=0.05)
