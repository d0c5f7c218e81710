"""A real Jupyter kernel that imports the checkout under test."""

import os
import signal
from contextlib import contextmanager

from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from tests.support import ROOT

SECONDS = 1200  # for a cell: only a hang takes so long


class Kernel(NotebookClient):
    def run(self, source, stop_at=None):
        """The cell's outputs. The stop button is pressed when an output shows `stop_at`."""
        self.stop_at = stop_at
        self.nb.cells.append(new_code_cell(source))
        return self.execute_cell(self.nb.cells[-1], len(self.nb.cells) - 1).outputs

    def process_message(self, message, *arguments):
        is_output = message["msg_type"] != "execute_input"
        if self.stop_at and is_output and self.stop_at in str(message["content"]):
            self.stop_at = None
            os.kill(self.km.provisioner.pid, signal.SIGINT)
        return super().process_message(message, *arguments)


@contextmanager
def started(folder):
    """Its working folder is `folder`, and so is its temporary one."""
    kernel = Kernel(new_notebook(), timeout=SECONDS, allow_errors=True, kernel_name="python3")
    paths = {"PYTHONPATH": ROOT, "TMPDIR": folder, "IPYTHONDIR": folder / "ipython"}
    environment = os.environ | {name: str(path) for name, path in paths.items()}
    with kernel.setup_kernel(cwd=folder, env=environment):
        yield kernel


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


def complaints(outputs):
    """What a notebook shows in red: the names of errors, and all of stderr."""
    errors = [output.ename for output in outputs if output.output_type == "error"]
    return errors + [output.text for output in outputs if output.get("name") == "stderr"]
