import os
import subprocess

import pytest


@pytest.fixture
def tmpfs_mounter():
    """A function that mounts a tmpfs of `kilobytes` at `directory`."""
    mounted = []

    def mount_directory(directory, kilobytes):
        command = ["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "none", directory]
        if os.geteuid() or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("a disk that can fill up takes the right to mount one")
        mounted.append(directory)
        return directory

    yield mount_directory
    for directory in mounted:
        subprocess.run(["umount", "--lazy", directory], check=True)
