"""Writing the model, the loadings and the report."""

from __future__ import annotations

from argparse import Namespace

from gpupca.batch.content import get_feature_names
from gpupca.batch.staging import Staging
from gpupca.batch.writers import get_output_suffix
from gpupca.cli.arguments import Artifacts
from gpupca.model import Model
from gpupca.sources.files import FileSource
from gpupca.sources.files.paths import File


def stage_artifacts(
    args: Namespace,
    staging: Staging,
    artifacts: Artifacts,
    model: Model,
    source: FileSource | None = None,
    fit_seconds: float | None = None,
) -> None:
    if artifacts.model:
        with staging.open_path(artifacts.model) as path:
            model.save(path)
    if artifacts.loadings:
        from gpupca.batch.writers.tables import write_loadings

        indices = tuple(map(str, range(model.n_features)))
        names = model.feature_names or (get_feature_names(source) if source else indices)
        with staging.open_path(artifacts.loadings) as path:
            write_loadings(path, str(get_output_suffix(artifacts.loadings.name)), names, model.rotation)
    if artifacts.report:
        stage_report(args, staging, artifacts.report, model, None if args.scheduler else source, fit_seconds)


def stage_report(
    args: Namespace,
    staging: Staging,
    target: File,
    model: Model,
    source: FileSource | None,
    fit_seconds: float | None = None,
) -> None:
    from gpupca.report import write_report

    with staging.open_path(target) as path:
        write_report(
            path,
            model,
            source,
            color=args.color,
            metric=args.metric,
            notes=source.notes if source else (),
            seconds=fit_seconds,
            device=args.device,
            memory=args.memory,
            progress=not args.quiet,
        )
