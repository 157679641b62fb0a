"""Custom logs: a user's files, described by a log config. See docs/own-logs.md."""
