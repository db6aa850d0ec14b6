"""What the search imports from here."""

from oribi.experiments.reports.tables import readable, show_number, show_some, show_value  # noqa: F401
