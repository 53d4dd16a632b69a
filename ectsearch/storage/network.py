"""Detects S3 and network file systems, on which SQLite and file locks are unreliable."""

import hashlib
import os
import tempfile
from pathlib import Path

import psutil

from ectsearch.errors import UserError
from ectsearch.storage.paths import is_s3_path

_NETWORK_TYPES = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "lustre", "gpfs", "ceph", "beegfs", "panfs", "wekafs"}
_LOCAL_FUSE_TYPES = {"fuse.fuse-overlayfs", "fuse.gocryptfs", "fuse.mergerfs"}


def is_on_network_storage(path: Path) -> bool:
    """Return whether the resolved `path` is on S3, a network file system or a FUSE mount that may be remote."""
    if is_s3_path(path):
        return True
    # If a directory has several mounts, the last one is in effect.
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    mount_type = next((mounts[directory] for directory in (path, *path.parents) if directory in mounts), "")
    is_remote_fuse = mount_type.partition(".")[0] == "fuse" and mount_type not in _LOCAL_FUSE_TYPES
    return mount_type in _NETWORK_TYPES or is_remote_fuse


def get_local_directory(run_directory: Path) -> Path:
    """Return `run_directory` if it is on a local disk, and otherwise a local cache directory for that run.

    The cache directory is created if necessary. Everything in it can be rebuilt from the run.
    """
    if not is_on_network_storage(run_directory):
        return run_directory
    temporary_directory = Path(tempfile.gettempdir()).resolve()
    if is_on_network_storage(temporary_directory):
        temporary_directory = Path("/tmp")
    cache_root = temporary_directory / f"ectsearch-stores-{os.getuid()}"
    cache_root.mkdir(mode=0o700, exist_ok=True)
    if cache_root.lstat().st_uid != os.getuid():
        raise UserError(f"{cache_root} belongs to another user. Set TMPDIR to a private directory.")
    parent_digest = hashlib.sha256(str(run_directory.parent).encode()).hexdigest()[:12]
    cache_directory = cache_root / parent_digest / run_directory.name
    cache_directory.mkdir(parents=True, exist_ok=True)
    return cache_directory
