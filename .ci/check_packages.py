"""Fails if a crate's package holds tests, or lacks a file that the binary is built from.

Usage: check_packages.py FOLDER_OF_CRATES DEPENDENCY_FILE
"""

import re
import sys
import tarfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def main() -> int:
    packages, dependency_file = map(Path, sys.argv[1:])
    packaged: set[Path] = set()
    faults = []
    for member in tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["members"]:
        name = tomllib.loads((ROOT / member / "Cargo.toml").read_text())["package"]["name"]
        (package,) = packages.glob(f"{name}-[0-9]*.crate")
        with tarfile.open(package) as archive:
            files = [Path(*Path(file).parts[1:]) for file in archive.getnames()]
        faults += [f"{package} holds {file}" for file in files if {"tests", "golden", "e2e"} & set(file.parts[:-1])]
        packaged |= {ROOT / member / file for file in files}
        # A file outside its own crate is out of reach once each package is unpacked alone.
        for source in (ROOT / member / file for file in files if file.suffix == ".rs"):
            code = source.read_text(encoding="utf-8").split("#[cfg(test)]\nmod tests {")[0]
            for included in re.findall(r'include_(?:str|bytes)!\(\s*"([^"]+)"', code):
                if source.stem != "tests" and not (source.parent / included).resolve().is_relative_to(ROOT / member):
                    faults.append(f"{source} includes {included}, which is outside its crate")
    words = re.split(r"(?<!\\)\s+", dependency_file.read_text().strip())[1:]
    sources = {Path(word.replace("\\ ", " ")).resolve() for word in words}
    own = {file for file in sources if file.is_file() and not file.is_relative_to(packages.resolve().parent)}
    faults += [f"no package holds {file}" for file in sorted(own - packaged)]
    print("\n".join(faults) or f"the packages hold all {len(own)} sources of the binary")
    return bool(faults) or not own


if __name__ == "__main__":
    sys.exit(main())
