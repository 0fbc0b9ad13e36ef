// Draws `window.board`, a dashboard whose panels have their answers, with Grafana's components.

// With `import`, the bundle would have a second copy of @grafana/data, and so of its registries.
const grafana = require("@grafana/data");
const ui = require("@grafana/ui");
const React = require("react");
const { createRoot } = require("react-dom/client");
const { framesOf } = require("./frames.js");

const { panels, start, end, columnPixels, rowPixels, gapPixels } = window.board;
const theme = grafana.createTheme();
const limits = { from: grafana.dateTime(1000 * start), to: grafana.dateTime(1000 * end) };

function Stat({ panel, frames, ...size }) {
  const [{ display }] = grafana.getFieldDisplayValues({
    data: frames,
    fieldConfig: panel.fieldConfig,
    reduceOptions: panel.options.reduceOptions,
    replaceVariables: (text) => text,
    theme,
  });
  const { colorMode, graphMode } = panel.options;
  const value = { ...display, title: undefined }; // Grafana names a value only among several.
  return <ui.BigValue {...{ value, theme, colorMode, graphMode }} {...size} />;
}

function Table({ panel, frames, ...size }) {
  if (!frames.length) return <Empty panel={panel} />;
  return <ui.Table data={frames[0]} cellHeight={panel.options?.cellHeight ?? "sm"} {...size} />;
}

function Graph({ panel, frames, ...size }) {
  if (!frames.length) return <Empty panel={panel} />;
  const timeRange = { ...limits, raw: limits };
  const { legend } = panel.options;
  return <ui.TimeSeries {...{ frames, legend, timeRange }} timeZone="utc" {...size} />;
}

function Empty({ panel }) {
  const style = { display: "grid", placeItems: "center", height: "100%" };
  return <div style={style}>{panel.fieldConfig.defaults.noValue ?? "No data"}</div>;
}

function Panel({ panel, frames }) {
  const Body = { stat: Stat, table: Table, timeseries: Graph }[panel.type];
  const { x, y, w, h } = panel.gridPos;
  const place = { left: x * columnPixels + gapPixels, top: y * rowPixels + gapPixels };
  return (
    <div style={{ position: "absolute", ...place }}>
      <ui.PanelChrome
        title={panel.title}
        width={w * columnPixels - gapPixels}
        height={h * rowPixels - gapPixels}
        padding={panel.type === "timeseries" ? "md" : "none"}
      >
        {(width, height) => <Body {...{ panel, frames, width, height }} />}
      </ui.PanelChrome>
    </div>
  );
}

Promise.all(panels.map((panel) => framesOf(panel, theme))).then((frames) =>
  createRoot(document.querySelector("main")).render(
    <grafana.ThemeContext.Provider value={theme}>
      <ui.GlobalStyles />
      {panels.map((panel, at) => (
        <Panel key={panel.id} panel={panel} frames={frames[at]} />
      ))}
    </grafana.ThemeContext.Provider>,
  ),
);
