"""The metadata is in setup.cfg. This adds dsrun.pth, which no metadata can describe."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Python runs this line at each start. It keeps --offload on in a command that sets PYTHONPATH.
# While dsrun's folder still leads that, Python finds the module by itself, with fewer imports.
_STARTUP = (
    "import os, sys; 'DSRUN_STARTUP' in os.environ and not sys.path[0].endswith('offload_site') "
    "and __import__('dsrun.launch.offload_site.sitecustomize')\n"
)


class _BuildWithStartup(build_py):
    def run(self):
        super().run()
        installed = self.get_finalized_command("install").install_lib
        folder = Path(installed if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "dsrun.pth").write_text(_STARTUP)


setup(cmdclass={"build_py": _BuildWithStartup})
