// The runs' data, unpacked. src/report/run_files.h describes what arrives.

// What a chart may have along its foot.
const AXES = [
  {
    key: "iteration",
    name: "step",
    format: formatWhole,
    tick: (value) => formatCount(value, 8),
    round: roundWholeStep,
  },
  {
    key: "tokens_seen",
    name: "tokens",
    format: formatCount,
    tick: (value) => formatCount(value, 8),
    round: roundWholeStep,
  },
  {
    key: "elapsed_seconds",
    name: "time",
    format: formatDuration,
    tick: (value) => formatDuration(value, true),
    round: roundTimeStep,
  },
];

function unpack({ type, base64 }) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new { Int32Array, Float32Array, Float64Array }[type](bytes.buffer);
}

// One metric of one run. `rows` are the lines that have it, or null for all; row -1 is before the first step.
class Series {
  constructor(run, values, rows) {
    Object.assign(this, { run, values, rows, places: new Map() });
    this.broken = [];
    for (let i = 0; i < values.length; i++) if (!Number.isFinite(values[i])) this.broken.push(i);
  }

  // Where each value lies on an axis; null if the run lacks that axis.
  along(axis) {
    const line = this.run.axes.get(axis);
    if (!line || !this.rows) return line;
    if (!this.places.has(axis))
      this.places.set(
        axis,
        Float64Array.from(this.rows, (row) => line[row] ?? 0),
      );
    return this.places.get(axis);
  }

  // The mean of the finite values in a window around each. It narrows near the start, where curves bend most.
  smoothed(window) {
    if (this.window === window) return this.means;
    const { values } = this;
    const means = new Float32Array(values.length);
    let [start, end, sum, count] = [0, 0, 0, 0];
    for (let i = 0; i < values.length; i++) {
      const reach = Math.min(window >> 1, (i + 3) >> 2);
      for (; start < i - reach; start++) {
        if (!Number.isFinite(values[start])) continue;
        sum -= values[start];
        count--;
        // A spike has rounded the other terms away, so they are added again.
        if (Math.abs(values[start]) > 1e6 * Math.abs(sum)) [end, sum, count] = [start + 1, 0, 0];
      }
      for (; end <= i + reach && end < values.length; end++) {
        if (!Number.isFinite(values[end])) continue;
        sum += values[end];
        count++;
      }
      means[i] = Number.isFinite(values[i]) ? sum / count : NaN;
    }
    Object.assign(this, { window, means });
    return means;
  }
}

// An axis has a value for every line and never falls, whatever the file says.
function risingLine({ values, rows }, lines) {
  const line = new Float64Array(lines);
  for (let i = 0; i < values.length; i++) line[rows ? rows[i] : i] = Number.isFinite(values[i]) ? values[i] : 0;
  for (let row = 1; row < lines; row++) line[row] = Math.max(line[row], line[row - 1]);
  return line;
}

// rl's initial_eval_reward is the point of eval_reward before the first step, and so on.
function joinInitialValues(run) {
  for (const [name, first] of run.series) {
    if (!name.startsWith("initial_eval_")) continue;
    const laterName = name.slice("initial_".length);
    const later = run.series.get(laterName) ?? { values: [], rows: [] };
    const values = Float32Array.from([first.values[0], ...later.values]);
    run.series.set(laterName, new Series(run, values, Int32Array.from([-1, ...(later.rows ?? later.values.keys())])));
    run.series.delete(name);
  }
}

// The name of a colour of the theme. Beyond those of the style sheet, hues follow the golden angle.
function runColour(index) {
  const name = `run-${index}`;
  if (!themeColour(name))
    document.documentElement.style.setProperty(`--${name}`, `hsl(${(index * 137.5) % 360} 55% 55%)`);
  return name;
}

function readRun(given, index) {
  const run = {
    name: given.name,
    colour: runColour(index),
    visible: true,
    facts: new Map(Object.entries(given.facts ?? {})),
    options: new Map(Object.entries(given.options ?? {})),
    samples: given.samples ?? [],
    spans: unpack(given.spans),
    grids: given.grids.map((grid) => ({ ...grid, values: unpack(grid.values) })),
    series: new Map(),
    axes: new Map(),
  };
  for (const { name, values, rows } of given.series)
    run.series.set(name, new Series(run, unpack(values), rows ? unpack(rows) : null));
  run.lines = run.series.get("iteration")?.values.length ?? 0;
  for (const axis of AXES) {
    if (run.series.has(axis.key)) run.axes.set(axis, risingLine(run.series.get(axis.key), run.lines));
    run.series.delete(axis.key);
  }
  joinInitialValues(run);
  return run;
}
