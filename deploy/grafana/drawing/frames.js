// From Prometheus's answers to the data frames that a panel draws.
//
// The transformations, overrides, mappings and units are Grafana's own. Its data source and the
// settings that its panels register are part of the server, so this file stands in for those.

const grafana = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

grafana.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(grafana.standardTransformers))].map((transformation) => ({
    id: transformation.id,
    name: transformation.name,
    transformation,
  })),
);

const STANDARD = `color decimals mappings max min noValue thresholds unit`.split(" ");
const CUSTOM = `align axisSoftMax axisSoftMin cellOptions drawStyle lineStyle lineWidth minWidth
  pointSize showPoints`.split(/\s+/);

const settings = new grafana.FieldConfigOptionsRegistry(() =>
  [
    ...STANDARD.map((path) => ({ id: path, path })),
    ...CUSTOM.map((path) => ({ id: `custom.${path}`, path, isCustom: true })),
  ].map((setting) => ({
    ...setting,
    name: setting.id,
    process: (value) => value,
    shouldApply: (field) => field.type !== "time",
  })),
);

const toNumber = (text) => Number(text.replace("Inf", "Infinity"));

/** A row for each series, and a column of text for each label. */
function asTable(result) {
  const labels = [...new Set(result.flatMap(({ metric }) => Object.keys(metric)))].sort();
  const column = (name, type, read) => ({ name, type, values: result.map(read) });
  return grafana.createDataFrame({
    fields: [
      column("Time", "time", ({ value }) => 1000 * value[0]),
      ...labels.map((label) => column(label, "string", ({ metric }) => metric[label] ?? "")),
      column("Value", "number", ({ value }) => toNumber(value[1])),
    ],
  });
}

function asSeries({ metric, value, values = [value] }, legend) {
  const displayNameFromDS = legend?.replace(/{{(\w+)}}/g, (_, label) => metric[label] ?? "");
  const times = values.map(([seconds]) => 1000 * seconds);
  const numbers = values.map(([, text]) => toNumber(text));
  return grafana.createDataFrame({
    fields: [
      // With an interval, Grafana leaves a gap where samples are missing.
      { name: "Time", type: "time", values: times, config: { interval: 1000 } },
      { name: "Value", type: "number", values: numbers, config: { displayNameFromDS } },
    ],
  });
}

/** `panel.answers` has the result of each of `panel.targets`. */
async function framesOf(panel, theme) {
  const raw = panel.targets.flatMap((target, at) => {
    const result = panel.answers[at];
    if (target.format === "table" && result.length) return [asTable(result)];
    return result.map((series) => asSeries(series, target.legendFormat));
  });
  const data = await lastValueFrom(grafana.transformDataFrame(panel.transformations ?? [], raw));
  const { defaults, overrides } = structuredClone(panel.fieldConfig);
  if (panel.type === "timeseries") {
    defaults.color ??= { mode: "palette-classic" };
    defaults.custom = { drawStyle: "line", pointSize: 5, ...defaults.custom };
  }
  return grafana.applyFieldOverrides({
    data,
    fieldConfig: { defaults, overrides },
    fieldConfigRegistry: settings,
    replaceVariables: (text) => text,
    theme,
    timeZone: "utc",
  });
}

module.exports = { framesOf };
