// Puts the page together, and wires its controls.

const WINDOWS = [1, 3, 5, 11, 21, 51, 101, 201, 501, 1001, 2001, 5001];

// `parts` are {run, node, draw}: what is drawn again when the view changes, or hidden with its run.
function makeView(parts) {
  let pending = false;
  const view = { axis: AXES[0], logX: false, zoom: null, window: 1, outliers: false };
  view.draw = () => {
    pending = false;
    byId("whole").hidden = !view.zoom;
    for (const { run, node } of parts) node.hidden = run?.visible === false;
    for (const part of parts) part.draw?.();
  };
  view.changed = (changes) => {
    Object.assign(view, changes);
    if (!pending) requestAnimationFrame(view.draw);
    pending = true;
  };
  return view;
}

function wireTheme(view) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const apply = (dark) => {
    document.documentElement.dataset.theme = dark ? "dark" : "light";
    byId("theme").textContent = dark ? "light theme" : "dark theme";
  };
  const change = (dark) => {
    apply(dark);
    view.changed({});
  };
  apply(system.matches);
  system.onchange = () => change(system.matches);
  byId("theme").onclick = () => change(document.documentElement.dataset.theme !== "dark");
}

function wireAxes(runs, view) {
  const buttons = AXES.map((axis) => {
    const button = element("button", axis.name);
    button.disabled = !runs.some((run) => run.axes.has(axis));
    setPressed(button, axis === view.axis);
    button.onclick = () => {
      for (const other of buttons) setPressed(other, other === button);
      view.changed({ axis, zoom: null });
    };
    return button;
  });
  byId("axes").append(...buttons);
  toggle(byId("log-x"), false, (logX) => view.changed({ logX, zoom: null }));
  toggle(byId("outliers"), false, (outliers) => view.changed({ outliers }));
  byId("whole").onclick = () => view.changed({ zoom: null });
}

// The window starts near a fiftieth of the middling run, but not so wide that it hides an upset.
function wireSmoothing(runs, view) {
  const lengths = runs.map((run) => run.lines).sort((a, b) => a - b);
  const widest = (steps) =>
    Math.max(
      0,
      WINDOWS.findLastIndex((window) => window <= steps),
    );
  const slider = Object.assign(byId("smoothing"), { max: Math.max(1, widest(lengths.at(-1) / 4)) });
  const read = () => {
    view.window = WINDOWS[slider.valueAsNumber];
    byId("window").textContent = view.window > 1 ? plural(view.window, "step") : "off";
  };
  slider.value = widest(Math.min(201, lengths[lengths.length >> 1] / 50));
  slider.oninput = () => {
    read();
    view.changed({});
  };
  read();
}

function wireLegend(runs, view) {
  byId("legend").append(
    ...runs.map((run) =>
      toggle(element("button.run", swatch(run), run.name), true, (visible) => {
        run.visible = visible;
        view.changed({});
      }),
    ),
  );
}

function main() {
  const data = JSON.parse(byId("data").textContent);
  const runs = data.runs.map(readRun),
    parts = [],
    view = makeView(parts);
  const names = runs.map((run) => run.name).join(" \u00b7 ");
  const title = data.title ?? (names.length <= 60 || runs.length === 1 ? names : `A comparison of ${runs.length} runs`);
  document.title = byId("title").textContent = title;
  byId("subtitle").textContent =
    "Hover for values, drag across a chart to zoom, and click a run's name below the table to hide it.";
  byId("footer").textContent = `Made by braid ${data.version}. This file holds all that it shows.`;
  byId("overview").append(overviewCard(runs, new Map(Object.entries(data.layer_titles))));

  const { known, others, charts } = metricSections(runs, view);
  const [rewards, ...training] = known;
  const rollouts = rolloutSection(runs),
    experts = expertSection(runs),
    statistics = statisticsSection(runs);
  const nothing = runs.every((run) => run.lines === 0) && element("h2", "No step has ended yet.");
  const sections = [
    nothing,
    rewards,
    rollouts.node,
    ...training,
    experts.node,
    statistics.node,
    others,
    optionsSection(runs),
  ];
  document.querySelector("main").append(...sections.filter(Boolean));
  parts.push(...charts, ...rollouts.parts, ...experts.parts, ...statistics.parts);

  wireTheme(view);
  wireLegend(runs, view);
  wireAxes(runs, view);
  wireSmoothing(runs, view);
  addEventListener("resize", () => view.changed({}));
  addEventListener("scroll", hideTooltip);
  view.draw();
}

main();
