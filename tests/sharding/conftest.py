import pytest

from farflung.launch.workers import Workers


@pytest.fixture(scope="package")
def workers():
    with Workers(4) as started:
        yield started
