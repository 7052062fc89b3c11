"""One self-contained HTML page: how many components to keep, what they mean, and which rows are outliers."""

from gpupca.report.page import check_libraries, write_report

__all__ = ["check_libraries", "write_report"]
