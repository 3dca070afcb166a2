// A card with one metric of every run. All charts share a `view`: {axis, logX, zoom, window, outliers, changed()}.

const PLOT_MARGIN = { top: 8, right: 14, bottom: 24 };
const DASHES = [[], [6, 4], [2, 3], [9, 3, 2, 3]];
const FEW_POINTS = 40;

class Chart {
  // `lines` are {run, series, name, dash}.
  constructor(metric, lines, view) {
    Object.assign(this, { metric, lines, view, isLog: false, curves: [] });
    this.canvas = element("canvas");
    this.canvas.setAttribute("role", "img");
    this.canvas.setAttribute("aria-label", metric.title);
    this.overlay = element("div");
    const plot = element("div.plot", this.canvas, this.overlay);
    const log = toggle(element("button", "log"), this.isLog, (pressed) => {
      this.isLog = pressed;
      this.draw();
    });
    const title = element("h3", metric.title, metric.note && element("span.note", metric.note));
    this.remark = element("p.note");
    this.node = element("div.card", element("div.heading", title, log), plot, this.remark);
    this.node.dataset.metric = metric.key;

    plot.onpointerdown = (event) => {
      if (event.button !== 0 || !this.x) return;
      this.dragStart = this.pixelOf(event);
      plot.setPointerCapture(event.pointerId);
    };
    plot.onpointermove = (event) => this.x && (this.dragStart === undefined ? this.hover(event) : this.drag(event));
    plot.onpointerup = (event) => this.endDrag(event);
    plot.onpointerleave = plot.onpointercancel = () => this.rest();
    plot.ondblclick = () => view.changed({ zoom: null });
  }

  findCurves() {
    const { axis, window } = this.view;
    const lines = this.lines.filter(({ run, series }) => run.visible && series.along(axis));
    return lines.map((line) => {
      const { series } = line;
      const smooths =
        !this.metric.exact && window > 1 && series.values.length > Math.max(FEW_POINTS, line.run.lines / 2);
      return { ...line, xs: series.along(axis), ys: series.values, means: smooths ? series.smoothed(window) : null };
    });
  }

  // From the start of the runs, unless zoomed.
  horizontalRange() {
    const { zoom, logX } = this.view;
    const starts = this.curves.map(({ xs }) => (logX ? (xs[lowerBound(xs, Number.MIN_VALUE)] ?? 1) : xs[0]));
    const [low, high] = [Math.min(...starts), Math.max(...starts, ...this.curves.map(({ xs }) => xs.at(-1)))];
    return zoom ?? [logX || low > high / 2 ? low : 0, high];
  }

  draw() {
    this.rest();
    this.x = null;
    this.curves = this.findCurves();
    const { clientWidth: width, clientHeight: height } = this.canvas;
    if (width === 0) return;
    const context = freshContext(this.canvas);
    const across = this.horizontalRange();
    for (const curve of this.curves) {
      curve.first = lowerBound(curve.xs, across[0]);
      curve.end = lowerBound(curve.xs, across[1] * (1 + 1e-12) + Number.MIN_VALUE);
    }
    const range = valueRange(this.curves, {
      isLog: this.isLog,
      trim: !this.view.outliers && !this.metric.exact,
      logX: this.view.logX,
    });
    this.remarkOnGaps();
    if (!range) {
      Object.assign(context, { fillStyle: themeColour("muted"), textAlign: "center" });
      context.fillText(this.isLog ? "no value above zero to show" : "no value to show", width / 2, height / 2);
      return;
    }
    if (this.metric.fromZero && !this.isLog) range[0] = Math.min(range[0], 0);
    if (range[0] === 0 && range[1] === 0) range[1] = 1;
    const bottom = height - PLOT_MARGIN.bottom,
      right = width - PLOT_MARGIN.right;
    this.y = makeScale(range, [bottom, PLOT_MARGIN.top], this.isLog, 0.04);
    const left = this.drawValueTicks(context, right, bottom);
    this.x = makeScale(across, [left, right], this.view.logX);
    this.box = { left, right, bottom };
    this.drawAxisTicks(context);
    context.beginPath();
    context.rect(left - 3, 0, right - left + 6, bottom);
    context.clip();
    this.drawCurves(context);
  }

  // Returns where the plot starts, after the labels.
  drawValueTicks(context, right, bottom) {
    const values = ticks(this.y, bottom / 27),
      { format } = this.metric;
    const labels = format ? values.map((value) => format(value, 9)) : formatTicks(values);
    const left = Math.max(42, ...labels.map((label) => context.measureText(label).width)) + 10;
    const [grid, muted] = [themeColour("grid"), themeColour("muted")];
    Object.assign(context, { textAlign: "right", textBaseline: "middle" });
    values.forEach((value, i) => {
      const height = Math.round(this.y.pixel(value));
      context.fillStyle = grid;
      context.fillRect(left, height, right - left, 1);
      context.fillStyle = muted;
      context.fillText(labels[i], left - 8, height);
    });
    return left;
  }

  drawAxisTicks(context) {
    const { left, right, bottom } = this.box,
      { axis } = this.view;
    const [line, muted] = [themeColour("line"), themeColour("muted")];
    Object.assign(context, { textAlign: "center", textBaseline: "top", fillStyle: line });
    context.fillRect(left, bottom, right - left, 1);
    let taken = context.measureText(axis.name).width;
    for (const value of ticks(this.x, (right - left) / 64, axis.round)) {
      const place = Math.round(this.x.pixel(value)),
        label = axis.tick(value),
        half = context.measureText(label).width / 2;
      const middle = Math.min(place, right + PLOT_MARGIN.right - half);
      if (middle - half < taken + 6) continue;
      taken = middle + half;
      context.fillStyle = line;
      context.fillRect(place, bottom, 1, 5);
      context.fillStyle = muted;
      context.fillText(label, middle, bottom + 9);
    }
    Object.assign(context, { textAlign: "left", fillStyle: muted });
    context.fillText(axis.name, 0, bottom + 9);
  }

  // Each step's own values lie faintly behind all the smoothed ones.
  drawCurves(context) {
    const most = Math.max(...this.curves.map(({ first, end }) => end - first));
    const faint = { globalAlpha: most > 10 * this.canvas.clientWidth ? 0.07 : 0.2, lineWidth: 1 }; // dense strokes pile up
    const stroke = (curve, ys, style) => {
      const colour = themeColour(curve.run.colour);
      Object.assign(context, { strokeStyle: colour, fillStyle: colour, lineJoin: "round" }, style);
      strokeColumns(context, columnsOf({ ...curve, ys }, this.x, this.y), style !== faint && most <= FEW_POINTS);
    };
    for (const curve of this.curves) if (curve.means) stroke(curve, curve.ys, faint);
    for (const curve of this.curves) {
      context.setLineDash(DASHES[curve.dash % DASHES.length]);
      stroke(curve, curve.means ?? curve.ys, { globalAlpha: 1, lineWidth: 1.7 });
      context.setLineDash([]);
      markBroken(context, curve.xs, curve.series.broken, this.x, PLOT_MARGIN.top / 2);
    }
  }

  remarkOnGaps() {
    const broken = this.curves.reduce((sum, { series }) => sum + series.broken.length, 0);
    const absent = new Set(
      this.lines.filter(({ run }) => run.visible && !run.axes.has(this.view.axis)).map(({ run }) => run.name),
    );
    this.remark.textContent = [
      broken > 0 && `\u00d7 ${plural(broken, "value")} ${NOT_FINITE}.`,
      absent.size > 0 && `Not shown, for want of ${this.view.axis.key}: ${[...absent].join(", ")}.`,
    ]
      .filter(Boolean)
      .join(" ");
  }

  pixelOf(event) {
    return Math.max(this.box.left, Math.min(this.box.right, event.clientX - this.canvas.getBoundingClientRect().left));
  }

  // The point nearest to a place, or null where the curve does not reach.
  nearestPoint({ xs }, place) {
    const REACH = 24;
    const after = lowerBound(xs, this.x.value(place));
    const distance = (i) => (i >= 0 && i < xs.length ? Math.abs(this.x.pixel(xs[i]) - place) : Infinity);
    const nearest = distance(after - 1) < distance(after) ? after - 1 : after;
    return (after > 0 && after < xs.length) || distance(nearest) <= REACH ? nearest : null;
  }

  hover(event) {
    const place = this.pixelOf(event),
      { axis } = this.view,
      format = this.metric.format ?? formatNumber;
    const points = this.curves.map((curve) => [curve, this.nearestPoint(curve, place)]).filter(([, i]) => i !== null);
    const smooths = points.some(([curve]) => curve.means);
    const rows = [
      element("tr", ...["", axis.name, "value", ...(smooths ? ["smoothed"] : [])].map((text) => element("th", text))),
    ];
    this.overlay.replaceChildren(styled(element("div.rule"), { left: `${place}px` }));
    for (const [{ run, name, xs, ys, means }, i] of points) {
      rows.push(
        element(
          "tr",
          element("td", swatch(run), name),
          element("td.note", axis.format(xs[i])),
          element("td", element("b", format(ys[i], 5))),
          smooths && element("td", means ? format(means[i], 5) : ""),
        ),
      );
      const [left, top] = [this.x.pixel(xs[i]), this.y.pixel((means ?? ys)[i])];
      if (!(top >= 0 && top <= this.box.bottom && left >= this.box.left - 1 && left <= this.box.right + 1)) continue;
      this.overlay.append(
        styled(element("div.dot"), { left: `${left}px`, top: `${top}px`, background: `var(--${run.colour})` }),
      );
    }
    if (points.length > 0) showTooltip(event, element("table", ...rows));
    else hideTooltip();
  }

  draggedPixels(event) {
    return [this.dragStart, this.pixelOf(event)].sort((a, b) => a - b);
  }

  drag(event) {
    const [left, right] = this.draggedPixels(event);
    hideTooltip();
    this.overlay.replaceChildren(styled(element("div.band"), { left: `${left}px`, width: `${right - left}px` }));
  }

  endDrag(event) {
    const LEAST_PIXELS = 6;
    if (this.dragStart === undefined) return;
    const pixels = this.draggedPixels(event);
    this.dragStart = undefined;
    if (pixels[1] - pixels[0] >= LEAST_PIXELS) this.view.changed({ zoom: pixels.map(this.x.value) });
  }

  rest() {
    this.dragStart = undefined;
    this.overlay.replaceChildren();
    hideTooltip();
  }
}
