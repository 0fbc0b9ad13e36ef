// Reads a JSON list of table panels with their answers, and prints each one's headings, and the
// text and colour of its cells. It needs no browser.

// @grafana/data looks for these when it is loaded.
globalThis.window = { addEventListener() {} };
globalThis.navigator ??= { languages: ["en"] };

const fs = require("node:fs");
const grafana = require("@grafana/data");
const { framesOf } = require("./frames.js");

async function shown(panel) {
  const [frame] = await framesOf(panel, grafana.createTheme());
  const fields = frame?.fields ?? [];
  return {
    headings: fields.map((field) => grafana.getFieldDisplayName(field, frame)),
    rows: Array.from({ length: frame?.length ?? 0 }, (_, row) =>
      fields.map((field) => field.display(field.values[row])),
    ),
  };
}

Promise.all(JSON.parse(fs.readFileSync(0, "utf8")).map(shown)).then((tables) =>
  console.log(JSON.stringify(tables)),
);
