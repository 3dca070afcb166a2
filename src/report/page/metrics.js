// Which metrics have a chart, and where. One that is `exact` is never smoothed or trimmed.

const METRIC_SECTIONS = [
  {
    title: "Rewards",
    metrics: [
      { key: "reward", title: "Reward" },
      { key: "eval_reward", title: "Held-out reward", exact: true },
      { key: "response_length", title: "Response length", note: "tokens" },
      { key: "entropy", title: "Entropy", note: "nats" },
      { key: "kl", title: "KL divergence" },
      { key: "clip_fraction", title: "Clipped tokens", format: formatPercent },
    ],
  },
  {
    title: "Loss",
    tall: true,
    metrics: [
      { key: "lm_loss", title: "Training loss", note: "nats a token" },
      { key: "validation_loss", title: "Validation loss", exact: true },
      { key: "mtp_loss", title: "MTP loss", note: "dashed from depth 2 on" },
    ],
  },
  {
    title: "Optimiser",
    metrics: [
      { key: "learning_rate", title: "Learning rate", exact: true, fromZero: true },
      { key: "grad_norm", title: "Gradient norm", note: "before clipping" },
    ],
  },
  {
    title: "Speed",
    metrics: [
      { key: "tokens_per_second", title: "Tokens a second", fromZero: true },
      { key: "tflops", title: "TFLOP/s", fromZero: true },
      { key: "mfu", title: "MFU", note: "share of the peak FLOP/s", format: formatPercent, fromZero: true },
    ],
  },
];

// "mtp_loss/2" is depth 2 of mtp_loss.
function splitSeriesName(name) {
  const depth = /^mtp_loss\/(\d+)$/.exec(name)?.[1];
  return depth ? ["mtp_loss", Number(depth)] : [name, 0];
}

// The lines of each metric, by its key.
function linesByMetric(runs) {
  const lines = new Map();
  for (const run of runs) {
    for (const [name, series] of run.series) {
      const [key, depth] = splitSeriesName(name);
      if (!lines.has(key)) lines.set(key, []);
      lines
        .get(key)
        .push({ run, series, name: depth ? `depth ${depth} of ${run.name}` : run.name, dash: Math.max(depth - 1, 0) });
    }
  }
  return lines;
}

// Returns the known sections that have data, a folded one with all other metrics, and the charts of both.
function metricSections(runs, view) {
  const lines = linesByMetric(runs),
    charts = [];
  const cardsOf = (metrics) => {
    const own = metrics
      .filter(({ key }) => lines.has(key))
      .map((metric) => new Chart(metric, lines.get(metric.key), view));
    for (const { key } of metrics) lines.delete(key);
    charts.push(...own);
    return own.length > 0 && element("div.cards", ...own.map((chart) => chart.node));
  };
  const known = METRIC_SECTIONS.map(({ title, tall, metrics }) => {
    const cards = cardsOf(metrics);
    return cards && element(tall ? "section.tall" : "section", element("h2", title), cards);
  });
  const cards = cardsOf([...lines.keys()].sort().map((key) => ({ key, title: key })));
  const others = cards && element("details", element("summary", `Other metrics (${cards.childElementCount})`), cards);
  if (others) others.ontoggle = () => view.changed({});
  return { known, others, charts };
}
