"""The `check` command."""

import hearabouts
from hearabouts.cli.display import print_json, print_lines, print_tables
from hearabouts.cli.options import Cluster, CompleteAnnotations, DataPath, Json, load_data, open_cluster
from hearabouts.text import Table, format_count


def check(
    data: DataPath, /, *, complete_annotations: CompleteAnnotations = False, json: Json = False, cluster: Cluster = None
) -> int:
    """Count a data set's clips and hours, and list every problem with its row."""
    with open_cluster(cluster):
        report = hearabouts.check(load_data(data, complete_annotations))
    if json:
        print_json(report.to_dict())
        return int(not report.usable)
    unlabeled_text = f", {report.unlabelled:,} unlabelled" if report.unlabelled else ""
    print_lines(f"{format_count(report.clips, 'clip')}{unlabeled_text}, {report.hours:.2f} hours")
    distributions = (("class", report.classes, report.class_hours), ("device", report.devices, report.device_hours))
    print_tables(
        Table(
            "", [kind, "clips", "hours"], [[name, f"{count:,}", f"{hours[name]:.2f}"] for name, count in counts.items()]
        )
        for kind, counts, hours in distributions
    )
    fold_rows = [
        [name, *(f"{count:,}" for count in split_counts.values())] for name, split_counts in report.folds.items()
    ]
    print_tables([Table("", ["fold", "train", "validation", "test"], fold_rows)])
    metadata_lines = (
        [f"Columns kept as metadata: {', '.join(report.metadata_columns)}."] if report.metadata_columns else []
    )
    print_lines(
        "",
        *metadata_lines,
        *report.notes,
        *([f"{problem.severity}: {problem}" for problem in report.problems] or ["No problems."]),
    )
    return int(not report.usable)
