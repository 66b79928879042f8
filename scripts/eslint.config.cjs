// ESLint's recommended rules. scripts/check.py installs it outside the repository, and runs it from the top folder.

const { configs } = require("@eslint/js");
const globals = require("globals");

const OLDER_THAN_THE_CHECK = [
  ...["axes", "axis", "compare", "controls", "descriptions", "graph", "more", "panel", "pasting", "picker"],
  ...["row", "rows", "runs", "saving", "settings", "views", "weightloom"],
];

module.exports = [
  { ignores: OLDER_THAN_THE_CHECK.map((name) => `js/${name}.js`) },
  configs.recommended,
  { languageOptions: { globals: { ...globals.browser, LiteGraph: "readonly" } } },
];
