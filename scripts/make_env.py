"""Build a virtual environment with this package and a real SGLang.

Usage: make_env.py DIRECTORY SGLANG_VERSION [REQUIREMENT ...]

Without requirements, this checkout is installed in editable mode. SGLang pins GPU-only
packages that do not install everywhere, so where no NVIDIA driver is present they are left out.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = str(ROOT / ".tools" / "uv" / "bin" / "uv")
NOT_ON_CPU = re.compile(
    r"cuda-|flash|humming-|nvidia-cutlass|nvidia-mathdx|nvshmem|quack-|sgl-|sglang-kernel|tilelang"
    r"|tml-|torch_memory_saver|torchaudio|torchcodec|modelscope|datasets|deepseek-recipe"
    r"|smg-grpc-servicer"
)
# 0.5.21 runs on 0.5.23's requirements, which saves downloading a third torch.
REQUIREMENTS_FROM = {"0.5.21": "0.5.23"}


def install(env: Path, *arguments: str) -> None:
    command = [UV, "pip", "install", "--python", str(env / "bin" / "python"), *arguments]
    subprocess.run(command, check=True)


def cpu_requirements(env: Path, version: str) -> list[str]:
    install(env, "--no-deps", f"sglang=={version}")
    metadata = next(env.glob("lib/*/site-packages/sglang-*.dist-info/METADATA")).read_text()
    declared = re.findall(r"^Requires-Dist: (.+)$", metadata, re.MULTILINE)
    kept = [line for line in declared if "extra ==" not in line and not NOT_ON_CPU.match(line)]
    return [*kept, "dill"]  # SGLang imports dill, and otherwise gets it through datasets.


def main() -> None:
    directory, version, *requirements = sys.argv[1:]
    env = Path(directory)
    requirements = requirements or ["--editable", str(ROOT)]
    subprocess.run([UV, "venv", "--allow-existing", "--python", sys.executable, env], check=True)
    if shutil.which("nvidia-smi"):
        install(env, "--prerelease=allow", f"sglang=={version}", *requirements)
        return
    install(env, *cpu_requirements(env, REQUIREMENTS_FROM.get(version, version)), *requirements)
    install(env, "--no-deps", f"sglang=={version}")


if __name__ == "__main__":
    main()
