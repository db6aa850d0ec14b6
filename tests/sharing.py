"""The fixture `without_reuse`, for tests that have not switched to it yet."""

from oribi.runtime import reuse


def stop_sharing(monkeypatch):
    monkeypatch.setattr(reuse, "_can_reuse", lambda agent, model: False)
