"""Gene names and annotations of 10x Genomics count matrices, in HDF5 or Matrix Market format."""

from collections.abc import Sequence

from gpupca.sources.files.columns import deduplicate_names
from gpupca.sources.files.matrix import MatrixShard

BARCODE = "barcode"
_EXPRESSION = "Gene Expression"


def name_genes(
    shard: MatrixShard, symbols: Sequence[str], kinds: Sequence[str], ids: Sequence[str] = ()
) -> None:
    """As in scanpy: name features by symbol, and leave out other feature types if there are genes."""
    shard.set_feature_names(deduplicate_names(symbols))
    annotations = {"gene_ids": ids, "feature_types": kinds}
    shard.feature_annotations = {name: values for name, values in annotations.items() if values}
    if _EXPRESSION in kinds:
        shard.non_feature_reasons = {column: kind for column, kind in enumerate(kinds) if kind != _EXPRESSION}
