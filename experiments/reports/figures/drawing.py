"""What the search imports from here."""

from oribi.experiments.reports.figures import Styles, count_along, panels, save_figure, shortened  # noqa: F401
