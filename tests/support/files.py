"""Folders' contents, a limit on the size of files, and a hub that lives in a temporary folder."""

import resource
import shutil
from contextlib import contextmanager
from fnmatch import fnmatch

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def contents(folder):
    """Return the bytes of every file within a folder, by its path there."""
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@contextmanager
def file_size_limit(max_bytes):
    """Have the system refuse this process's writes past a size. They fail in each library as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class FakeHub:
    """Stands in for `snapshot_download`, and lays out its cache as that does. No request is made."""

    def __init__(self, cache, monkeypatch):
        self.cache = cache
        self.folders = {}  # by commit
        self.refs = {}  # the commit of each repository's branch
        self.after_download = lambda: None
        monkeypatch.setattr("huggingface_hub.snapshot_download", self.download)

    def push(self, hub_id, folder, branch="main"):
        """Make a folder the head of a branch, and return its commit."""
        commit = f"{len(self.folders) + 1:040x}"
        self.folders[commit] = folder
        self.refs[hub_id, branch] = commit
        return commit

    def download(self, hub_id, allow_patterns, revision=None):
        revision = revision or "main"
        commit = self.refs.get((hub_id, revision), revision)
        if commit not in self.folders:
            raise OSError("404 Client Error")
        repository = self.cache / f"models--{hub_id.replace('/', '--')}"
        snapshot = repository / "snapshots" / commit
        for name in contents(self.folders[commit]):
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.folders[commit] / name, snapshot / name)
        if revision != commit:
            (repository / "refs").mkdir(exist_ok=True)
            (repository / "refs" / revision).write_text(commit)
        self.after_download()
        return str(snapshot)
