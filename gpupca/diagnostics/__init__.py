"""The statistics behind the report and the plots. Nothing here imports matplotlib or Jinja."""

from gpupca.diagnostics.components import contributions, correlations, quality
from gpupca.diagnostics.distances import row_distances
from gpupca.diagnostics.dominance import find_dominant_feature, find_dominant_row
from gpupca.diagnostics.sampling import Survey, survey

__all__ = [
    "Survey",
    "contributions",
    "correlations",
    "find_dominant_feature",
    "find_dominant_row",
    "quality",
    "row_distances",
    "survey",
]
