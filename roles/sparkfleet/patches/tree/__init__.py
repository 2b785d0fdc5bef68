"""Source trees as patches see them: files, read-only views, and a scratch copy."""
