// The two tables: what each run is and reached, and its options.

const LAYER_HUES = new Map(Object.entries({ M: 150, G: 205, K: 265, "*": 28, "+": 355, W: 180, C: 315, H: 85, E: 48 }));

// With its depths of multi-token prediction. Runs of earlier releases have it only among their options.
function patternOf({ facts, options }) {
  const depths = Math.min(64, Math.max(0, Number(options.get("mtp-num-layers")) || 0));
  const mtp = `/${options.get("mtp-hybrid-override-pattern") ?? ""}`.repeat(depths);
  return facts.get("pattern") ?? (options.get("hybrid-layer-pattern") ?? "") + mtp;
}

function layerTile(symbol, title) {
  const tile = Object.assign(element("span.tile.mono", symbol), { title });
  tile.style.setProperty("--hue", LAYER_HUES.get(symbol) ?? 220);
  if (!LAYER_HUES.has(symbol)) tile.style.setProperty("--chroma", "10%");
  return tile;
}

function drawPattern(pattern, titles, isLong) {
  const blocks = pattern.replaceAll("|", "").split("/");
  const tiles = blocks.flatMap((block, depth) => [
    depth > 0 && element("span.note", `MTP ${depth}`),
    ...[...block].map((symbol, index) => layerTile(symbol, `layer ${index}: ${titles.get(symbol) ?? symbol}`)),
  ]);
  return element(isLong ? "div.pattern.long" : "div.pattern", ...tiles);
}

// These three summarise a metric, and give undefined for a run that lacks it.
const lastOf = (run, key) => run.series.get(key)?.values.at(-1);

function closingMean(run, key) {
  const values = run.series.get(key)?.values;
  const tail = values?.subarray(-Math.ceil(values.length / 50)).filter(Number.isFinite);
  return tail && tail.reduce((sum, value) => sum + value, 0) / tail.length;
}

function medianOf(run, key) {
  const sorted = run.series.get(key)?.values.filter(Number.isFinite).sort();
  return sorted && (sorted[sorted.length >> 1] ?? NaN);
}

const factOf = (run, key) => (run.facts.has(key) ? Number(run.facts.get(key)) : undefined);
const endOf = (run, axis) => run.axes.get(AXES[axis])?.at(-1);
const formatLoss = (value) =>
  Math.abs(value) >= 0.01 && Math.abs(value) < 1e4 ? value.toFixed(4) : formatNumber(value, 4);

function activeRemark(run) {
  const active = factOf(run, "active_parameters");
  return active < factOf(run, "parameters") && `${formatCount(active)} active`;
}

function unfinishedRemark(run) {
  const planned = factOf(run, "iterations");
  return (endOf(run, 0) ?? 0) < planned && `of ${formatWhole(planned)}`;
}

const SUMMARY_COLUMNS = [
  { title: "parameters", value: (run) => factOf(run, "parameters"), format: formatCount, remark: activeRemark },
  { title: "steps", value: (run) => endOf(run, 0) ?? 0, format: formatWhole, remark: unfinishedRemark },
  { title: "tokens", value: (run) => endOf(run, 1), format: formatCount },
  { title: "time", value: (run) => endOf(run, 2), format: formatDuration },
  { title: "loss", value: (run) => closingMean(run, "lm_loss"), format: formatLoss },
  { title: "validation", value: (run) => lastOf(run, "validation_loss"), format: formatLoss },
  { title: "reward", value: (run) => closingMean(run, "reward"), format: formatLoss },
  { title: "held-out reward", value: (run) => lastOf(run, "eval_reward"), format: formatLoss },
  { title: "tokens/s", value: (run) => medianOf(run, "tokens_per_second"), format: formatCount },
  { title: "MFU", value: (run) => medianOf(run, "mfu"), format: formatPercent },
];

function summaryCell(run, { format, remark }, value) {
  if (value === undefined) return element("td.note", "\u2013");
  const note = remark?.(run);
  return element(Number.isFinite(value) ? "td" : "td.bad", format(value), note && element("p.note", note));
}

function hardwareOf({ facts }) {
  const ranks = Number(facts.get("ranks"));
  return [facts.get("device"), facts.get("precision"), ranks > 1 && plural(ranks, "rank")].filter(Boolean).join(", ");
}

function overviewCard(runs, titles) {
  const columns = SUMMARY_COLUMNS.map((column) => ({ ...column, values: runs.map(column.value) })).filter(
    ({ values }) => values.some((value) => value !== undefined),
  );
  const patterns = runs.map(patternOf),
    isLong = patterns.some((pattern) => pattern.length > 24);
  const machines = new Set(runs.map(hardwareOf));
  const rows = runs.map((run, i) =>
    element(
      "tr",
      element("td.name", swatch(run), element("b", run.name), machines.size > 1 && element("p.note", hardwareOf(run))),
      element("td.left", drawPattern(patterns[i], titles, isLong)),
      ...columns.map((column) => summaryCell(run, column, column.values[i])),
    ),
  );
  const head = element(
    "tr",
    element("th", "run"),
    element("th.left", "layers"),
    ...columns.map(({ title }) => element("th", title)),
  );
  const kinds = [...titles]
    .filter(([symbol]) => patterns.some((pattern) => pattern.includes(symbol)))
    .map(([symbol, title]) => element("span.kind", layerTile(symbol, title), title));
  const method = "Loss and reward are means of the last 2% of steps; speeds are medians.";
  const machine = machines.size === 1 && hardwareOf(runs[0]) ? ` Run on ${hardwareOf(runs[0])}.` : "";
  return element(
    "div.card",
    element("div.scroll", element("table", head, ...rows)),
    element("div.key.note", ...kinds),
    element("p.note", method + machine),
  );
}

function optionsSection(allRuns) {
  const runs = allRuns.filter((run) => run.options.size > 0);
  if (runs.length === 0) return null;
  const names = [...new Set(runs.flatMap((run) => [...run.options.keys()]))].sort();
  const differs = (name) => runs.some((run) => run.options.get(name) !== runs[0].options.get(name));
  const table = (head, shownNames, shownRuns) =>
    element(
      "div.scroll",
      element(
        "table",
        head,
        ...shownNames.map((name) =>
          element(
            "tr.mono",
            element("td", `--${name}`),
            ...shownRuns.map((run) => element("td", run.options.get(name) ?? "\u2013")),
          ),
        ),
      ),
    );
  const [different, shared] = [names.filter(differs), names.filter((name) => !differs(name))];
  const head = element(
    "tr",
    element("th", "where they differ"),
    ...runs.map((run) => element("th", swatch(run), run.name)),
  );
  return element(
    "section.options",
    element("h2", "Options"),
    element(
      "div.card",
      different.length > 0 && table(head, different, runs),
      element(
        "details",
        element("summary", plural(shared.length, runs.length > 1 ? "shared option" : "option")),
        table(null, shared, [runs[0]]),
      ),
    ),
  );
}
