import re
from dataclasses import dataclass, field

import pytest
from jupyter_client.manager import start_new_kernel

from support.lab import kernel_environment


@dataclass
class Result:
    printed: str = ""
    value: str | None = None
    displays: list = field(default_factory=list)
    error: str | None = None
    traceback: str = ""


class Kernel:
    def __init__(self, folder):
        environment = kernel_environment() | {"IPYTHONDIR": str(folder / "ipython")}
        self.manager, self.client = start_new_kernel(env=environment, cwd=folder)
        self.folder = folder

    def run(self, code, on_print=None):
        result = Result()

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                result.printed += content["text"]
                if on_print:
                    on_print(content["text"])
            elif message["msg_type"] == "execute_result":
                result.value = content["data"]["text/plain"]
            elif message["msg_type"] == "display_data":
                result.displays.append(content["data"])
            elif message["msg_type"] == "error":
                result.traceback = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))

        reply = self.client.execute_interactive(
            code, output_hook=collect, timeout=240, stop_on_error=False
        )
        result.error = reply["content"].get("ename")
        return result


def started(folder):
    kernel = Kernel(folder)
    kernel.run("import torch; model = torch.nn.Conv2d(3, 8, 3); x = torch.ones(2, 3, 8, 8)")
    kernel.run("model(x) @ model(x);")
    assert kernel.run("%load_ext dlprof_jupyter") == Result()
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """A real kernel that has already used torch."""
    yield from started(tmp_path_factory.mktemp("kernel"))


@pytest.fixture
def fresh_kernel(tmp_path):
    yield from started(tmp_path)
