"""Selection of `n_neighbors` and `n_components` for an input: one scan, then trial fits on its landmarks."""

import logging

from patchfold.landmark.fit import build_landmark_graph
from patchfold.landmark.selection import tuning
from patchfold.landmark.settings import Settings
from patchfold.pipeline.execution.engine import start_engine
from patchfold.pipeline.execution.inputs import open_input
from patchfold.pipeline.execution.job import Job
from patchfold.pipeline.passes.scan import scan
from patchfold.storage.exports.output_checks import match_suffix


def tune(job: Job, settings: Settings, rules: tuning.TuningSettings, save_figure: bool) -> tuning.Tuning:
    """Run the trials that `rules` specifies. If `save_figure` is true, plot them to `job.output`."""
    if save_figure:
        # Matplotlib is slow to import.
        from patchfold.storage.exports.figure_output import FIGURE_SUFFIXES, reject_foreign_figure
        from patchfold.visualization.tuning_plots import plot_tuning

        suffix = match_suffix(job.output.url, FIGURE_SUFFIXES)
        reject_foreign_figure(job.output, job.overwrite)
    job = job.with_schema(settings.schema)
    source = open_input(job.inputs, job.options, labels=job.labels)
    settings.validate_input(source.n_rows, source.n_features, source.label_column is not None)
    with start_engine(job.resources) as engine:
        landmark_graph = build_landmark_graph(
            scan(source, settings, engine).sample, settings, source.schema, source.feature_names
        )
        logging.getLogger("patchfold").info(
            f"Trying {len(rules.candidates)} values of k on {len(landmark_graph.landmarks):,} landmarks."
        )
        result = tuning.tune_hyperparameters(
            settings.method_spec, landmark_graph, settings.n_components, rules
        )
    if save_figure:
        job.output.write("", plot_tuning(result).encode(suffix[1:]))
    return result
