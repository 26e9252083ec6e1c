"""Lays out the agent as the init container copies it into a pod: `python -m roundel.agent.bundle FOLDER SHELL`."""

import shutil
import sys
from pathlib import Path

import prometheus_client

import roundel


def bundle(folder: Path, static_shell: Path) -> None:
    package, library = Path(roundel.__file__).parent, folder / "lib"
    sources = {
        "prometheus_client": Path(prometheus_client.__file__).parent,
        "roundel/agent": package / "agent",
        "roundel/telemetry": package / "telemetry",
    }
    for name, source in sources.items():
        shutil.copytree(source, library / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(package / "__init__.py", library / "roundel")
    (library / "__main__.py").write_text("from roundel.agent.pod import main\n\nmain()\n")
    shutil.copy(package / "agent" / "start.sh", folder)
    shutil.copy(static_shell, folder / "sh")


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), Path(sys.argv[2]))
