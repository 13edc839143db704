"""`make gpu-wheels`: collect the wheels that `make gpu-check` needs on an offline machine that has torch."""

import argparse
import subprocess
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

WANTED = ["fstore", "pytest", "pytest-timeout", "hypothesis", "openpyxl"]
# A torchvision built for another torch breaks transformers, and no part of the check needs it or timm.
TIED_TO_TORCH = ["torch", "torchvision", "timm"]
FOR_A_CPU = ["numba"]  # large, and no path on a card imports it
PLATFORMS = [f"manylinux_2_{glibc}_x86_64" for glibc in range(39, 4, -1)]
PLATFORMS += ["manylinux2014_x86_64", "manylinux1_x86_64"]


def missing(wanted: Iterable[str], have: dict[str, str], skip: Iterable[str], python: str) -> dict[str, str]:
    """The packages that are missing or unsuitable on the machine, each at the version installed here."""
    found: dict[str, str] = {}
    left_out = {canonicalize_name(name) for name in skip}
    queue = [Requirement(name) for name in wanted]
    while queue:
        requirement = queue.pop()
        name = canonicalize_name(requirement.name)
        if name in found or name in left_out or (name in have and requirement.specifier.contains(have[name], True)):
            continue
        found[name] = metadata.version(name)
        for needed in map(Requirement, metadata.requires(name) or []):
            places = [{"extra": extra, "python_version": python} for extra in ("", *requirement.extras)]
            if needed.marker is None or any(map(needed.marker.evaluate, places)):
                queue.append(needed)
    found.pop("fstore", None)
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--have", type=Path, help="that machine's `pip list --format=freeze`; by default torch alone")
    parser.add_argument("--skip", nargs="+", default=[], help="packages to do without, such as the large faiss-gpu")
    parser.add_argument("--python", default="3.12", help="that machine's version")
    parser.add_argument("--out", type=Path, default=Path("wheels"))
    options = parser.parse_args(argv)
    pins = [line.partition("==") for line in options.have.read_text().split()] if options.have else []
    have = {canonicalize_name(name): version for name, _, version in pins if version}
    packages = missing(WANTED, have, [*TIED_TO_TORCH, *FOR_A_CPU, *options.skip], options.python)
    for old in options.out.glob("*.whl"):
        old.unlink()  # two versions of one package would stop the install
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--python-version", options.python, "--dest", str(options.out)]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*command, *(f"{name}=={version}" for name, version in packages.items())], check=True)
    sizes = {wheel.name.partition("-")[0]: wheel.stat().st_size / 1e6 for wheel in options.out.glob("*.whl")}
    largest = ", ".join(f"{name} {sizes[name]:.0f}" for name in sorted(sizes, key=sizes.get, reverse=True)[:5])
    print(f"{len(sizes)} wheels in {options.out}, {sum(sizes.values()):,.0f} MB. The largest: {largest}.")


if __name__ == "__main__":
    main()
