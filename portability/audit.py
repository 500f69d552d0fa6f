"""Fails unless auditwheel finds each Linux wheel as portable as its name says."""

import json
import subprocess
import sys

from packaging.utils import parse_wheel_filename


def glibc_of(tag: str) -> tuple[int, ...]:
    """A tag that isn't manylinux's counts as the latest."""
    return tuple(map(int, tag.split("_")[1:3])) if tag.startswith("manylinux_") else (sys.maxsize,)


for wheel in sys.argv[1:]:
    command = [sys.executable, "-m", "auditwheel", "show", "--json", wheel]
    found = json.loads(subprocess.check_output(command))
    (tag,) = parse_wheel_filename(found["wheel"])[3]
    if found["external_libs"] or glibc_of(found["overall_tag"]) > glibc_of(tag.platform):
        sys.exit(f"{wheel} isn't as portable as its name says:\n{json.dumps(found, indent=2)}")
    print(f"{wheel} is consistent with {found['overall_tag']}.")
