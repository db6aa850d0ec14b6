"""Another path to two functions of record.py."""

from oribi.experiments.storage.record import digest, plain_json

__all__ = ["digest", "plain_json"]
