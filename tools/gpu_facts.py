"""Print, as JSON, what the GPU report says of this machine.

This is a program of its own because a broken driver can crash or hang whatever loads CUDA.
"""

import json
import os
import platform
import subprocess
from importlib import metadata

import torch
import torch.distributed as dist
from torch.cuda import nccl

import course_lib
from course_lib.gpus import gpu_problem, installed_gpus


def commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def version_of(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} MISSING"


def main() -> None:
    problem, installed = gpu_problem(), installed_gpus()
    has_nccl = dist.is_available() and dist.is_nccl_available()
    gpus = [f"{gpu.name} (compute capability {gpu.capability or 'unknown'})" for gpu in installed]
    facts = {
        "course_lib": f"{course_lib.__version__}, commit {commit()}",
        "System": f"{platform.platform()}, {os.cpu_count()} cores",
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or "not in this build",
        "NCCL": ".".join(map(str, nccl.version())) if has_nccl else "not in this build",
        "Driver": installed[0].driver if installed else "none",
        "GPUs": ", ".join(f"{gpus.count(gpu)} × {gpu}" for gpu in dict.fromkeys(gpus)) or "none",
        "Packages": ", ".join(map(version_of, ("numpy", "ipykernel", "nbval", "pytest"))),
    }
    usable = 0 if problem else torch.cuda.device_count()
    print(json.dumps({"facts": facts, "gpus": usable, "problem": problem}))


if __name__ == "__main__":
    main()
