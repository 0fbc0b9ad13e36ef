"""Writes the dashboards: `python deploy/grafana/dashboards.py [FOLDER]`."""

import string
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.common import (
    BigValueGraphMode,
    DataSourceRef,
    TableColoredBackgroundCellOptions,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")

POD = 'instance="$pod"'
CHIPS = f'{POD}, chip=~"$chip"'
JOB = f'{POD}, job_id=~"$job"'

CHIP, LINK, NAME = "chip {{chip}}", "{{chip}} → {{neighbour}}", "{{job_name}} ({{job_id}})"
SHARE = "percentunit"
MODELLED = "A share of modelled time, over the last 5 s of wall-clock time."


def described(panel, title, description, unit, width, height):
    panel.title(title).description(description).unit(unit).datasource(SOURCE)
    return (panel.min(0) if unit == SHARE else panel).span(width).height(height)


def coloured(*steps):
    """Pairs of the value at which a colour starts, None for the first, and the colour."""
    thresholds = [models.Threshold(value=value, color=colour) for value, colour in steps]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(thresholds)


def graph(title, description, unit, legends, width=12):
    """`legends` has each query's."""
    panel = timeseries.Panel().legend(common.VizLegendOptions().show_legend(True))
    for letter, (expression, legend) in zip(string.ascii_uppercase, legends.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression)
        panel.with_target(query.legend_format(legend))
    return described(panel, title, description, unit, width, 8)


def number(title, description, unit, expression, bad_from=None):
    query = prometheus.Dataquery().ref_id("A").expr(expression).instant()
    steps = [(None, "text")] if bad_from is None else [(None, "green"), (bad_from, "red")]
    panel = stat.Panel().with_target(query).thresholds(coloured(*steps))
    panel.reduce_options(common.ReduceDataOptions().calcs(["last"]))
    return described(panel.graph_mode(BigValueGraphMode.NONE), title, description, unit, 4, 4)


def matrix(title, description, expression, column, row, order, colours):
    """Grafana takes rows and columns as they come, so they are first sorted by label `order`."""
    query = prometheus.Dataquery().ref_id("A").expr(expression).instant()
    panel = table.Panel().with_target(query.format(PromQueryFormat.TABLE)).thresholds(colours)
    pivot = {"columnField": column, "rowField": row, "valueField": "Value", "emptyValue": "null"}
    steps = [
        (
            "convertFieldType",
            {"conversions": [{"targetField": order, "destinationType": "number"}]},
        ),
        ("sortBy", {"sort": [{"field": order}]}),
        ("groupingToMatrix", pivot),
        *[("sortBy", {"sort": [{"field": f"{row}\\{column}"}]})] * (order == column),
    ]
    for name, options in steps:
        panel.with_transformation(models.DataTransformerConfig(id_val=name, options=options))
    panel.cell_options(TableColoredBackgroundCellOptions()).min_width(50)
    return described(panel, title, description, SHARE, 12, 9)


def special(value, text):
    result = models.ValueMappingResult(text=text, color="red")
    return [models.ValueMap(options={str(value): result})]


def chip_map(title, description, metric, colours):
    """A chip that is down has -1."""
    value = f"(podsim_chip_up{{{POD}}} - 1 < 0 or {metric}{{{POD}}})"
    placed = f"{value} * on (chip) group_left (x, y, z, slice_index) podsim_chip_info{{{POD}}}"
    rows = f'label_join({placed}, "slice_z_y", ",", "slice_index", "z", "y")'
    where = "Columns are x, and rows are slice, z and y."
    panel = matrix(title, f"{description} {where}", rows, "x", "slice_z_y", "chip", colours)
    return panel.mappings(special(-1, "DOWN"))


def link_map(title, description, expression, colours):
    # A bare number in the first column would be coloured as if it were a value. Zeros make it sort.
    rows = expression
    for zeros, digits in (("", ".*"), ("0", ".."), ("00", ".")):
        rows = f'label_replace({rows}, "sender", "chip {zeros}$1", "chip", "({digits})")'
    where = "Rows send, and columns receive."
    return matrix(
        title, f"{description} {where}", rows, "neighbour", "sender", "neighbour", colours
    )


def variable(name, label, query):
    chooser = dashboard.QueryVariable(name).label(label).datasource(SOURCE).query(query)
    chooser.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return chooser.sort(models.VariableSort.NUMERICAL_ASC)


def any_of(chooser):
    everything = models.VariableOption(text="All", value="$__all")
    return chooser.multi(True).include_all(True).all_value(".*").current(everything)


def board(name, description, chooser, panels):
    built = dashboard.Dashboard(f"podsim: {name}").uid(f"podsim-{name}").description(description)
    built.tags(["podsim"]).time("now-15m", "now").refresh("5s")
    built.link(
        dashboard.DashboardLink("podsim")
        .type(models.DashboardLinkType.DASHBOARDS)
        .tags(["podsim"])
        .include_vars(True)
        .keep_time(True)
    )
    built.with_variable(
        dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
    )
    built.with_variable(variable("pod", "Pod", "label_values(podsim_pod_info, instance)"))
    built.with_variable(any_of(chooser))
    for at, panel in enumerate(panels, start=1):
        built.with_panel(panel.id(at))
    finished = built.build()
    finished.links[0].placement = None  # The SDK's default hides it in a menu.
    return finished


def chips():
    return variable("chip", "Chips", f"label_values(podsim_chip_up{{{POD}}}, chip)")


def rate(metric, labels):
    return f"rate({metric}{{{labels}}}[$__rate_interval])"


def modelled_rate(metric, labels):
    """For each second of modelled time, as the real slice would see it. It has gaps when idle."""
    clock = f"({rate('podsim_modelled_seconds_total', POD)} > 0)"
    return f"{rate(metric, labels)} / on (instance) group_left () {clock}"


def load():
    return coloured((None, "transparent"), (0.001, "dark-blue"), (0.3, "blue"), (0.6, "green"))


def pod_panels():
    def per_chip(title, description, unit, metric, width=8):
        return graph(title, description, unit, {f"podsim_chip_{metric}{{{CHIPS}}}": CHIP}, width)

    yield number("Chips up", "Chips that answer.", "none", f"sum(podsim_chip_up{{{POD}}})")
    down = f"sum(1 - podsim_chip_up{{{POD}}})"
    yield number("Chips down", "Lost, and not yet replaced.", "none", down, bad_from=1)
    replaced = f"sum(podsim_chip_replacements_total{{{POD}}})"
    yield number("Chips replaced", "Since the pod started.", "none", replaced, bad_from=1)
    mean = f"avg(podsim_chip_mxu_utilization_ratio{{{POD}}})"
    yield number("MXU utilisation", f"The mean of the chips. {MODELLED}", SHARE, mean)
    yield number("Running", "Jobs that have the pod.", "none", f"podsim_jobs_running{{{POD}}}")
    yield number("Queued", "Jobs that wait their turn.", "none", f"podsim_jobs_queued{{{POD}}}")
    yield chip_map("Chip map: MXU", MODELLED, "podsim_chip_mxu_utilization_ratio", load())
    fullness = coloured((None, "transparent"), (0, "green"), (0.75, "orange"), (0.9, "red"))
    peak = "The recent peak, with a program's temporaries, over the capacity."
    yield chip_map("Chip map: HBM", peak, "podsim_chip_hbm_peak_ratio", fullness)
    yield per_chip("MXU utilisation", MODELLED, SHARE, "mxu_utilization_ratio")
    yield per_chip("Vector utilisation", MODELLED, SHARE, "vector_utilization_ratio")
    yield per_chip("Duty cycle", f"In kernels, not in waits. {MODELLED}", SHARE, "duty_cycle_ratio")
    yield per_chip("HBM used", "Arrays that stay between programs.", "bytes", "hbm_used_bytes")
    yield per_chip("HBM bandwidth", MODELLED, SHARE, "hbm_bandwidth_utilization_ratio")
    yield per_chip("VMEM peak", "The largest recent kernel's tiles.", "bytes", "vmem_peak_bytes")
    compilations = {
        f"60 * {rate('podsim_compilations_total', POD)}": "all",
        f"60 * {rate('podsim_recompilations_total', POD)}": "repeated",
    }
    yield graph("Compilations", "In each minute of wall-clock time.", "cpm", compilations)
    speed = {rate("podsim_modelled_seconds_total", POD): "modelled over wall-clock"}
    yield graph("Emulation speed", "Modelled time, over the time it takes here.", SHARE, speed)


def interconnect_panels():
    links, busy = f"podsim_link_health_ratio{{{POD}}}", "podsim_link_utilization_ratio"
    yield number("Links", "Both directions count as one.", "none", f"count({links}) / 2")
    yield number("Cut", "Traffic goes around them.", "none", f"sum({links} == bool 0) / 2", 1)
    slow = f"sum(({links} < bool 1) * ({links} > bool 0)) / 2"
    yield number("Slow", "They have a part of their bandwidth.", "none", slow, bad_from=1)
    yield number("Busiest link", MODELLED, SHARE, f"max({busy}{{{POD}}})")
    yield number("Mean link", MODELLED, SHARE, f"avg({busy}{{{POD}}})")
    sent = f"sum(podsim_link_sent_bytes_total{{{POD}}})"
    yield number("Sent", "Over all links, since the pod started.", "bytes", sent)
    loads = f"{busy}{{{CHIPS}}}"
    yield link_map("Link utilisation", MODELLED, loads, load())
    health, colours = (
        f"podsim_link_health_ratio{{{CHIPS}}}",
        coloured((None, "transparent"), (0, "orange"), (1, "green")),
    )
    state = link_map("Link state", "The bandwidth left.", health, colours)
    yield state.mappings(special(0, "CUT"))
    yield graph("Busiest links", MODELLED, SHARE, {f"topk(10, {loads})": LINK})
    each_second = "In each second of modelled time."
    throughput = f"topk(10, {modelled_rate('podsim_link_sent_bytes_total', CHIPS)})"
    yield graph("Link throughput", each_second, "Bps", {throughput: LINK})
    for title, description, unit, metric in (
        ("Collectives", each_second, "ops", "collectives_total"),
        ("Collective payload", f"Of one device. {each_second}", "Bps", "collective_bytes_total"),
        (
            "Time in collectives",
            "Of modelled time, hidden or not.",
            SHARE,
            "collective_seconds_total",
        ),
    ):
        yield graph(
            title, description, unit, {modelled_rate(f"podsim_{metric}", POD): "{{kind}}"}, 8
        )


def job_panels():
    def of(metric, more=""):
        return f"podsim_job_{metric}{{{JOB}{more}}}"

    def latest(expression):
        return f"{expression} and topk(1, {of('progress_timestamp_seconds')})"

    last = "Of the chosen job that stepped last."
    yield number("Step", last, "none", latest(of("step")))
    yield number("Progress", last, SHARE, latest(f"{of('step')} / {of('steps')}"))
    yield number("Modelled step time", last, "s", latest(of("step_modelled_seconds")))
    yield number("MXU utilisation", last, SHARE, latest(of("mxu_utilization_ratio")))
    yield number("Checkpoints", last, "none", latest(of("checkpoints_total")))
    yield number("Restarts", last, "none", latest(of("restarts_total")), bad_from=1)
    scraped = "At the latest step before each scrape."
    losses = of("metric", ', key=~"(?i).*loss.*"')
    yield graph("Loss", scraped, "none", {losses: f"{NAME} {{{{key}}}}"})
    yield graph("All scalars", scraped, "none", {of("metric"): f"{NAME} {{{{key}}}}"})
    for title, description, unit, metric in (
        (
            "Modelled step time",
            "What a step takes on the real slice.",
            "s",
            "step_modelled_seconds",
        ),
        ("Wall-clock step time", "What it takes to emulate.", "s", "step_wall_seconds"),
        ("MXU utilisation", "A share of the step's modelled time.", SHARE, "mxu_utilization_ratio"),
        ("Step", "The furthest made. It stands still during a recovery.", "none", "step"),
        ("Checkpoints", "Written since the pod started.", "none", "checkpoints_total"),
        ("Restarts", "Times the job went back to a checkpoint.", "none", "restarts_total"),
    ):
        yield graph(title, description, unit, {of(metric): NAME}, 8)


def main(folder):
    jobs = variable("job", "Jobs", f"label_values(podsim_job_step{{{POD}}}, job_id)")
    for name, *rest in (
        ("pod", "Chips, memory and the queue.", chips(), pod_panels()),
        ("interconnect", "Links and collectives.", chips(), interconnect_panels()),
        ("job", "Training jobs.", jobs, job_panels()),
    ):
        text = JSONEncoder(sort_keys=True, indent=2).encode(board(name, *rest))
        (folder / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "dashboards")
