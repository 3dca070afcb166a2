// The statistics of --log-layer-statistics, as heat maps. Each function returns parts: {run, node, draw()}.

const STATISTIC_TITLES = new Map([
  ["expert_load", "busiest expert over the mean"],
  ["router_entropy", "router entropy"],
  ["gate_decay", "share of the state kept"],
  ["state_norm", "state norm"],
  ["max_attention_logit", "largest attention logit"],
]);

function layerName(name) {
  const mtp = /^mtp\.layers\.(\d+)\..*?(\d+)$/.exec(name);
  return mtp ? `MTP ${Number(mtp[1]) + 1}, layer ${mtp[2]}` : name.replace(/^decoder\.layers\./, "layer ");
}

function spanName(run, span) {
  const [first, last] = [span > 0 ? run.spans[span - 1] + 1 : run.axes.get(AXES[0])[0], run.spans[span]];
  return first === last ? `step ${formatWhole(last)}` : `steps ${formatWhole(first)}\u2013${formatWhole(last)}`;
}

const gridsNamed = (run, name) => run.grids.filter((grid) => grid.name === name);
const spanOf = ({ values, width }, span) => values.subarray(span * width, (span + 1) * width);

function overMean(values) {
  const mean = values.reduce((sum, value) => sum + value, 0) / values.length;
  return values.map((value) => value / mean);
}

const largestOverMean = (values) => overMean(values).reduce((most, value) => Math.max(most, value));

function expertLoadCard(run) {
  const ramp = ["cold", "even", "hot"],
    OCTAVES = 2;
  const grids = gridsNamed(run, "expert_load"),
    heatMap = new HeatMap();
  const chooser = stepper(run.spans.length, (span) => {
    const rows = grids.map((grid) => {
      const tokens = spanOf(grid, span),
        busiest = largestOverMean(tokens);
      return {
        name: layerName(grid.layer),
        tokens,
        values: overMean(tokens),
        remark: busiest > 0 ? `max ${busiest.toFixed(1)}\u00d7` : "",
      };
    });
    heatMap.show({
      rows,
      ramp,
      share: (ratio) => 0.5 + Math.log2(ratio) / (2 * OCTAVES),
      columnName: String,
      describe: ({ name, tokens, values }, expert) => [
        `${name}, expert ${expert}`,
        `${formatNumber(values[expert], 3)}\u00d7 the mean: ${formatNumber(tokens[expert], 4)} tokens a step`,
      ],
    });
    return spanName(run, span);
  });
  const node = element(
    "div.card",
    element("div.heading", element("h3", swatch(run), run.name), chooser),
    heatMap.node,
    rampKey(ramp, "\u00bc\u00d7", "4\u00d7", "each expert's tokens over its layer's mean"),
  );
  return { run, node, draw: () => heatMap.draw() };
}

// One statistic by layer and time. A list, such as the experts' load, counts by its largest entry over its mean.
function statisticCard(run, chosenName) {
  const ramp = ["even", "accent"],
    heatMap = new HeatMap(),
    body = element("div");
  const draw = () => {
    const rows = gridsNamed(run, chosenName()).map((grid) => ({
      name: layerName(grid.layer),
      values: grid.width === 1 ? grid.values : run.spans.map((_, span) => largestOverMean(spanOf(grid, span))),
    }));
    const range = valueRange(rows.map(({ values }) => ({ ys: values, first: 0, end: values.length })));
    if (!range) return body.replaceChildren(element("p.note", "No layer of this run has it."));
    body.replaceChildren(heatMap.node, rampKey(ramp, formatNumber(range[0], 3), formatNumber(range[1], 3), "by step"));
    heatMap.show({
      rows,
      ramp,
      share: makeScale(range, [0, 1], false).pixel,
      countsFromOne: true,
      columnName: (span) => formatCount(run.spans[span]),
      describe: ({ name, values }, span) => [`${name}, ${spanName(run, span)}`, formatNumber(values[span], 4)],
    });
  };
  return { run, node: element("div.card", element("div.heading", element("h3", swatch(run), run.name)), body), draw };
}

function expertSection(runs) {
  const parts = runs.filter((run) => gridsNamed(run, "expert_load").length > 0).map(expertLoadCard);
  const unlogged = runs.filter(
    (run) => run.lines > 0 && patternOf(run).includes("E") && !parts.some((part) => part.run === run),
  );
  const advice =
    unlogged.length > 0 &&
    element(
      "p.note",
      `Not logged by ${unlogged.map((run) => run.name).join(", ")}. A run needs --log-layer-statistics for it.`,
    );
  const cards = element("div.cards.wide", ...parts.map((part) => part.node));
  return {
    parts,
    node: (parts.length > 0 || advice) && element("section.experts", element("h2", "Expert load"), cards, advice),
  };
}

function statisticsSection(runs) {
  const names = new Set(runs.flatMap((run) => run.grids.map((grid) => grid.name)));
  const choice = element("select", ...[...names].map((name) => new Option(STATISTIC_TITLES.get(name) ?? name, name)));
  if (names.has("expert_load")) choice.value = "expert_load";
  choice.setAttribute("aria-label", "The statistic");
  const parts = runs.filter((run) => run.grids.length > 0).map((run) => statisticCard(run, () => choice.value));
  choice.onchange = () => parts.forEach((part) => part.draw());
  const cards = element("div.cards.wide", ...parts.map((part) => part.node));
  return {
    parts,
    node:
      parts.length > 0 && element("section.statistics", element("div.heading", element("h2", "Layers"), choice), cards),
  };
}
