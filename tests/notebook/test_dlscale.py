import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "cell",
    [
        "%%dlscale --model nowhere\nmodel(x)",
        "%%dlscale -o 1a\nmodel(x)",
        "%%dlscale --layouts two\nmodel(x)",
        "%%dlscale --layouts 9999x1\nmodel(x)",
        "%%dlscale\n1 + 1",
    ],
)
def test_misuse_is_a_usage_error(kernel, cell):
    assert kernel.run(cell).error == "UsageError"
