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
    FieldTextAlignment,
    TableCellBackgroundDisplayMode,
    TableColoredBackgroundCellOptions,
    VisibilityMode,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")

POD = 'instance="$pod"'
CHIPS = f'{POD}, chip=~"$chip"'
JOB = f'{POD}, job_id=~"$job"'

NAME = "{{job_name}} ({{job_id}})"
SHARE = "percentunit"
MODELLED = "A share of modelled time, over the last 5 s of wall-clock time."

# The colour of a map's cell is that of the first pattern that its text matches. Green is left to
# mean healthy, so a busy link or MXU is never green.
LOAD = {
    r".*: (DOWN|CUT)": "dark-red",
    r".*\(slow\)": "dark-orange",
    r".*: ([6-9]\d|\d{3,})%": "dark-purple",
    r".*: [3-5]\d%": "dark-blue",
    r".*: [12]\d%": "#34527f",
    r".*%": "#3d424d",
}
FULLNESS = {
    r".*: DOWN": "dark-red",
    r".*: (9\d|\d{3,})%": "dark-orange",
    r".*: (7[5-9]|8\d)%": "yellow",
    r".*%": "dark-green",
}
# A job's id is random, so its first digit mostly tells it from the others.
OWNERS = {
    r".*: free": "#3d424d",
    r".*: [0-2].*": "dark-blue",
    r".*: [3-5].*": "dark-purple",
    r".*: [67].*": "#1b6b72",
    r".*: [89].*": "#7a3b69",
    r".*: [a-c].*": "#5a4fcf",
    r".*: [d-f].*": "#6b5b3e",
}
LOAD_KEY = "Grey is under 10%, dull blue under 30%, blue under 60%, and purple above."


def described(panel, title, description, unit, width, height):
    panel.title(title).description(description).unit(unit).datasource(SOURCE)
    return (panel.min(0).max(1) if unit == SHARE else panel).span(width).height(height)


def coloured(*steps):
    """Pairs of the value at which a colour starts, None for the first, and the colour."""
    thresholds = [models.Threshold(value=value, color=colour) for value, colour in steps]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(thresholds)


def graph(title, description, unit, legends, width=12, from_zero=True):
    """`legends` has each query's."""
    panel = timeseries.Panel().legend(common.VizLegendOptions().show_legend(True))
    for letter, (expression, legend) in zip(string.ascii_uppercase, legends.items(), strict=False):
        query = prometheus.Dataquery().ref_id(letter).expr(expression)
        panel.with_target(query.legend_format(legend))
    # An axis that does not start at 0 makes a steady figure's noise look like a change.
    if from_zero:
        panel.axis_soft_min(0)
    panel.line_width(2).show_points(VisibilityMode.AUTO)
    return described(panel, title, description, unit, width, 7)


def spread(title, description, unit, expression, width=8):
    """Chips that do the same work have the same line, so a line for each would show only one."""
    legends = {f"max({expression})": "highest", f"min({expression})": "lowest"}
    panel = graph(title, f"{description} Choose chips to see them alone.", unit, legends, width)
    for name, colour, style in (
        ("highest", "blue", {"fill": "solid"}),
        ("lowest", "yellow", {"fill": "dash", "dash": [6, 8]}),
    ):
        look = {"color": {"mode": "fixed", "fixedColor": colour}, "custom.lineStyle": style}
        panel.with_override(
            models.MatcherConfig(id_val="byNames", options={"names": [name]}),
            [models.DynamicConfigValue(id_val=key, value=x) for key, x in look.items()],
        )
    return panel


def number(title, description, unit, expression, bad_from=None, width=3):
    query = prometheus.Dataquery().ref_id("A").expr(expression).instant()
    # "No data" takes the first colour, and must not look healthy.
    verdicts = [] if bad_from is None else [(0, "green"), (bad_from, "red")]
    panel = stat.Panel().with_target(query).thresholds(coloured((None, "text"), *verdicts))
    panel.reduce_options(common.ReduceDataOptions().calcs(["last"]))
    return described(panel.graph_mode(BigValueGraphMode.NONE), title, description, unit, width, 3)


def controller():
    """A target that has vanished has no `up` at all."""
    answers = f"max(up{{{POD}}}) or vector(0)"
    panel = number(
        "Controller", "While it is down, the other panels have no data.", "none", answers
    )
    states = {
        "0": models.ValueMappingResult(text="DOWN", color="red"),
        "1": models.ValueMappingResult(text="UP", color="green"),
    }
    return panel.mappings([models.ValueMap(options=states)])


def labelled(expression, label, text, source="chip", pattern=".*"):
    """Sets `label` wherever `source` matches. $1 in `text` is the pattern's first group."""
    return f'label_replace({expression}, "{label}", "{text}", "{source}", "{pattern}")'


def joined(expression, label, separator, *sources):
    quoted = ", ".join(f'"{each}"' for each in (label, separator, *sources))
    return f"label_join({expression}, {quoted})"


def in_percent(expression, by):
    """Moves a share into the label `state`, as "83%" or "0.8%"."""
    percent = f"round(100 * {expression}) >= 10 or round(100 * {expression}, 0.1)"
    counted = f'count_values by ({by}) ("state", {percent})'
    return labelled(counted, "state", "$1%", "state", "(.*)")


def listing(expression, colours, steps):
    """A table of an instant query's labels, after Grafana's transformations `steps`."""
    query = prometheus.Dataquery().ref_id("A").expr(expression).instant()
    panel = table.Panel().with_target(query.format(PromQueryFormat.TABLE))
    for name, options in steps:
        panel.with_transformation(models.DataTransformerConfig(id_val=name, options=options))
    mappings = [
        models.RegexMap(
            options=models.DashboardRegexMapOptions(
                pattern=pattern, result=models.ValueMappingResult(color=colour)
            )
        )
        for pattern, colour in colours.items()
    ]
    panel.mappings(mappings).thresholds(coloured((None, "transparent")))
    flat = TableColoredBackgroundCellOptions(mode=TableCellBackgroundDisplayMode.BASIC)
    return panel.cell_options(flat).align(FieldTextAlignment.CENTER).min_width(80)


def in_order_of(label):
    conversion = {"targetField": label, "destinationType": "number"}
    return [
        ("convertFieldType", {"conversions": [conversion]}),
        ("sortBy", {"sort": [{"field": label}]}),
    ]


def torus_map(cells, colours, order):
    """Puts the text `cell` where `chip` is, with each z and each slice as further columns.

    A cell is text because Grafana's has room for one field, and it must name its chip or link.
    Grafana takes rows and columns as they come, so the transformations `order` sort them first.
    """
    placed = f"{cells} * on (chip) group_left (x, y, z, slice_index) podsim_chip_info{{{POD}}}"
    placed = labelled(placed, "row", "y=$1", "y", "(.*)")
    placed = labelled(placed, "x", "x=$1", "x", "(.*)")
    placed = labelled(placed, "in_z", " z=$1", "z", "([1-9].*)")
    placed = labelled(placed, "in_slice", " slice $1", "slice_index", "([1-9].*)")
    placed = joined(placed, "column", "", "arrow", "x", "in_z", "in_slice")
    pivot = {"columnField": "column", "rowField": "row", "valueField": "cell", "emptyValue": "null"}
    corner = ("organize", {"renameByName": {"row\\column": "Row"}})
    return listing(placed, colours, [*order, ("groupingToMatrix", pivot), corner])


def chip_map(title, description, metric, colours):
    down = labelled(f"podsim_chip_up{{{POD}}} == 0", "state", "DOWN")
    states = f"({down} or on (chip) {in_percent(f'{metric}{{{POD}}}', 'chip')})"
    cells = joined(labelled(states, "name", "#$1", "chip", "(.*)"), "cell", ": ", "name", "state")
    panel = torus_map(cells, colours, in_order_of("chip"))
    where = "Each cell starts with its chip's number."
    return described(panel, title, f"{description} {where}", "none", 12, 10)


def job_map():
    free = labelled(f"podsim_chip_up{{{POD}}}", "job_id", "free")
    owners = f"(podsim_chip_job_info{{{POD}}} or on (chip) {free})"
    cells = joined(labelled(owners, "name", "#$1", "chip", "(.*)"), "cell", ": ", "name", "job_id")
    panel = torus_map(cells, OWNERS, in_order_of("chip")).min_width(130)
    return described(panel, "Chip map: jobs", "The job that has each chip.", "none", 12, 10)


def facts(title, description, metric, headings, colours):
    """A row for each of a metric's series, with a column for each label in `headings`."""
    places = {label: at for at, label in enumerate(headings)}
    steps = [
        *in_order_of("cube"),
        ("filterFieldsByName", {"include": {"names": list(headings)}}),
        ("organize", {"renameByName": headings, "indexByName": places}),
    ]
    panel = listing(f"{metric}{{{POD}}}", colours, steps).no_value("None")
    return described(panel, title, description, "none", 6, 10)


def cube_panels():
    only = "Only a pod of whole cubes has any."
    for title, description, metric, bad_from in (
        ("Optical switches", only, "optical_switches", None),
        ("Rewirings", "For a job's slice, or to bring in a spare.", "rewirings_total", None),
        ("Spare cubes", "Ready to take a lost one's place.", "spare_cubes", None),
        ("Broken cubes", "They wait for `podsim fault repair`.", "broken_cubes", 1),
    ):
        count = f"sum(podsim_{metric}{{{POD}}}) or 0 * sum(podsim_pod_info{{{POD}}})"
        yield number(title, description, "none", count, bad_from, width=6)
    yield job_map()
    headings = {"cube": "Cube", "state": "State", "place": "Place"}
    states = {"broken": "dark-red", "spare": "dark-green"}
    yield facts("Cubes", f"Where each is used. {only}", "podsim_cube_info", headings, states)
    headings = {"cube": "Cube", "axis": "Along", "next_cube": "Joins"}
    description = "The cube to which the switches of an axis join each cube's upper face."
    yield facts("Circuits", description, "podsim_circuit_info", headings, {})


def of_links(expression):
    """One value for each link, the larger of its two directions'."""
    info = f"podsim_link_info{{{POD}}}"
    both = f"{expression} * on (chip, neighbour) group_left (axis, start, end) {info}"
    return f"max by (axis, start, end) ({both})"


def link_map(width):
    health = f"podsim_link_health_ratio{{{CHIPS}}}"
    load = in_percent(of_links(f"podsim_link_utilization_ratio{{{CHIPS}}}"), "axis, start, end")
    slow = f"{load} and on (start, end) {of_links(health)} < 1"
    states = " or on (start, end) ".join(
        (
            labelled(f"{of_links(health)} == 0", "state", "CUT"),
            labelled(slow, "state", "$1 (slow)", "state", "(.*)"),
            load,
        )
    )
    cells = joined(joined(states, "link", "-", "start", "end"), "cell", ": ", "link", "state")
    cells = labelled(cells, "chip", "$1", "start", "(.*)")
    for axis, arrow in (("x", "→ "), ("y", "↓ "), ("z", "↗ ")):
        cells = labelled(cells, "arrow", arrow, "axis", axis)
    # A chip has a link to every other slice, and only one cell.
    between_slices = f'podsim_link_info{{{POD}, axis="slice"}}'
    cells = f"({cells} unless on (axis) {between_slices})"
    order = [*in_order_of("chip"), ("sortBy", {"sort": [{"field": "axis"}]})]
    description = (
        "Each chip's link to the next along x (→), y (↓) and z (↗), in its busier direction. "
        f"{MODELLED} {LOAD_KEY} Links between slices are left out."
    )
    return described(torus_map(cells, LOAD, order), "Link map", description, "none", width, 10)


def faulty_links(width):
    """A large pod's map has to be scrolled, and this keeps its faults in sight."""
    health = of_links(f"podsim_link_health_ratio{{{POD}}}")
    cut = labelled(f"{health} == 0", "state", "CUT")
    slow = in_percent(f"({health} < 1)", "axis, start, end")
    links = joined(f"{cut} or on (start, end) {slow}", "link", "-", "start", "end")
    steps = [
        *in_order_of("start"),
        ("filterFieldsByName", {"include": {"names": ["link", "state"]}}),
        ("organize", {"renameByName": {"link": "Link", "state": "Bandwidth left"}}),
    ]
    panel = listing(links, {"CUT": "dark-red", ".*%": "dark-orange"}, steps)
    description = "Every link that is cut or slow, those between slices included."
    return described(
        panel.no_value("None reported"), "Faulty links", description, "none", width, 10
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


def pod_panels():
    def per_chip(title, description, unit, metric):
        return spread(title, description, unit, f"podsim_chip_{metric}{{{CHIPS}}}")

    yield controller()
    yield number("Chips up", "Chips that answer.", "none", f"sum(podsim_chip_up{{{POD}}})")
    down = f"sum(1 - podsim_chip_up{{{POD}}})"
    yield number("Chips down", "Lost, and not yet replaced.", "none", down, bad_from=1)
    replaced = f"sum(podsim_chip_replacements_total{{{POD}}})"
    yield number("Chips replaced", "Since the pod started.", "none", replaced, bad_from=1)
    mean = f"avg(podsim_chip_mxu_utilization_ratio{{{POD}}})"
    yield number("MXU utilisation", f"The mean of the chips. {MODELLED}", SHARE, mean, width=6)
    yield number("Running", "Jobs that have their chips.", "none", f"podsim_jobs_running{{{POD}}}")
    yield number("Queued", "Jobs that wait their turn.", "none", f"podsim_jobs_queued{{{POD}}}")
    busy = f"{MODELLED} {LOAD_KEY}"
    yield chip_map("Chip map: MXU utilisation", busy, "podsim_chip_mxu_utilization_ratio", LOAD)
    peak = "The recent peak, with temporaries, over the capacity. Yellow from 75%, orange from 90%."
    yield chip_map("Chip map: HBM peak", peak, "podsim_chip_hbm_peak_ratio", FULLNESS)
    yield from cube_panels()
    yield per_chip("MXU utilisation", MODELLED, SHARE, "mxu_utilization_ratio")
    yield per_chip("Vector utilisation", MODELLED, SHARE, "vector_utilization_ratio")
    yield per_chip("Duty cycle", f"In kernels, not in waits. {MODELLED}", SHARE, "duty_cycle_ratio")
    yield per_chip("HBM used", "Arrays that stay between programs.", "bytes", "hbm_used_bytes")
    yield per_chip("HBM bandwidth", MODELLED, SHARE, "hbm_bandwidth_utilization_ratio")
    yield per_chip("VMEM peak", "The largest recent kernel's tiles.", "bytes", "vmem_peak_bytes")
    power = "Modelled, without the host's. It is assumed, unless pod_info says published."
    yield per_chip("Power", power, "watt", "power_watts")
    compilations = {
        f"60 * {rate('podsim_compilations_total', POD)}": "all",
        f"60 * {rate('podsim_recompilations_total', POD)}": "repeated",
    }
    yield graph("Compilations", "In each minute of wall-clock time.", "cpm", compilations, 8)
    slowdown = {f"1 / ({rate('podsim_modelled_seconds_total', POD)} > 0)": "times slower"}
    yield graph("Emulation slowdown", "Wall-clock time over modelled time.", "short", slowdown, 8)


def interconnect_panels():
    links, busy = f"podsim_link_health_ratio{{{POD}}}", "podsim_link_utilization_ratio"
    yield controller()
    yield number("Links", "Both directions count as one.", "none", f"count({links}) / 2")
    yield number("Cut", "Traffic goes around them.", "none", f"sum({links} == bool 0) / 2", 1)
    slow = f"sum(({links} < bool 1) * ({links} > bool 0)) / 2"
    yield number("Slow", "They have a part of their bandwidth.", "none", slow, bad_from=1)
    yield number("Busiest link", MODELLED, SHARE, f"max({busy}{{{POD}}})")
    yield number("Mean link", MODELLED, SHARE, f"avg({busy}{{{POD}}})")
    sent = f"sum(podsim_link_sent_bytes_total{{{POD}}})"
    yield number("Sent", "Over all links, since the pod started.", "bytes", sent, width=6)
    yield link_map(19)
    yield faulty_links(5)
    yield spread("Link utilisation", MODELLED, SHARE, f"{busy}{{{CHIPS}}}", 12)
    each_second = "In each second of modelled time."
    throughput = modelled_rate("podsim_link_sent_bytes_total", CHIPS)
    yield spread("Link throughput", each_second, "Bps", throughput, 12)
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
        used = f"{modelled_rate(f'podsim_{metric}', POD)} and podsim_{metric}{{{POD}}} > 0"
        yield graph(title, description, unit, {used: "{{kind}}"}, 8)


def job_panels():
    def of(metric, more=""):
        return f"podsim_job_{metric}{{{JOB}{more}}}"

    def latest(expression):
        return f"{expression} and topk(1, {of('progress_timestamp_seconds')})"

    def while_running(expression):
        """An ended job keeps its last figures, which would draw a plateau."""
        return f"{expression} and on (job_id) {of('running')} == 1"

    yield controller()
    last = "Of the chosen job that stepped last."
    yield number("Step", last, "none", latest(of("step")))
    yield number("Progress", last, SHARE, latest(f"{of('step')} / {of('steps')}"))
    yield number("Modelled step time", last, "s", latest(of("step_modelled_seconds")), width=6)
    yield number("MXU utilisation", last, SHARE, latest(of("mxu_utilization_ratio")))
    yield number("Checkpoints", last, "none", latest(of("checkpoints_total")))
    yield number("Restarts", last, "none", latest(of("restarts_total")), bad_from=1)
    scraped = "At the latest step before each scrape."
    losses = of("metric", ', key=~"(?i).*loss.*"')
    for title, scalars in (("Loss", losses), ("All scalars", of("metric"))):
        legends = {while_running(scalars): f"{NAME} {{{{key}}}}"}
        yield graph(title, scraped, "none", legends, from_zero=False)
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
        ("Goodput", "The share of modelled time that faults have left.", SHARE, "goodput_ratio"),
        ("Chips", "Those that the job has.", "none", "chips"),
    ):
        panel = graph(title, description, unit, {while_running(of(metric)): NAME}, 8)
        yield panel.decimals(0).axis_soft_max(5) if unit == "none" else panel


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
