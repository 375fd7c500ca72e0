import pytest
from playwright.sync_api import sync_playwright

from support.lab import Lab, LabServer, launch_chromium


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    server = LabServer(tmp_path_factory.mktemp("lab"))
    server.add_kernel("other-language", language="julia")
    server.add_kernel("without", prelude="import sys; sys.modules['dlprof_jupyter'] = None")
    server.add_kernel(
        "other-version", prelude="import dlprof_jupyter.notebook.messages as m; m.PROTOCOL = 99"
    )
    yield server
    server.stop()


@pytest.fixture
def lab(browser, server):
    """Every browser test also holds that nothing went wrong, and that no other host was asked."""
    lab = Lab(browser, server)
    yield lab
    errors, foreign = list(lab.errors), list(lab.foreign_requests)
    lab.page.close()
    server.stop_kernels()
    server.reset_settings()
    assert errors == []
    assert foreign == []
