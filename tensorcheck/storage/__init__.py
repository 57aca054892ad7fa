"""Bytes: files on disk, remote objects, members of archives, folders, and outputs on their way to disk."""
