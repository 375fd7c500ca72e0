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


@pytest.fixture(scope="module")
def shared_lab(browser, server):
    lab = Lab(browser, server)
    yield lab
    lab.page.close()


@pytest.fixture
def lab(request, browser, server):
    """Every browser test also holds that nothing went wrong, and that no other host was asked."""
    is_own = request.node.get_closest_marker("own_page")
    lab = Lab(browser, server) if is_own else request.getfixturevalue("shared_lab")
    yield lab
    errors, foreign = list(lab.errors), list(lab.foreign_requests)
    if is_own:
        lab.page.close()
        server.stop_kernels()
        server.reset_settings()
    else:
        lab.clear()
    assert errors == []
    assert foreign == []
