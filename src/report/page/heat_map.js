// A grid of coloured cells, with a name for each row.

const WIDEST_CELL = 72;

class HeatMap {
  // `map` has: `rows`, {name, values, remark}; `ramp`, the theme's names of evenly spaced colours; `share(value)`, a
  // value's place on the ramp from 0 to 1; `columnName(column)`; `countsFromOne`, if the tenth column deserves a name
  // more than the first; and `describe(row, column)`, a tooltip's two lines.
  constructor() {
    this.canvas = element("canvas");
    this.node = element("div", this.canvas);
    this.canvas.onpointermove = (event) => this.hover(event);
    this.canvas.onpointerleave = hideTooltip;
  }

  show(map) {
    this.map = map;
    this.rowHeight = Math.max(12, Math.min(28, Math.floor(320 / map.rows.length)));
    this.columns = Math.max(...map.rows.map(({ values }) => values.length));
    this.node.style.height = `${this.rowHeight * map.rows.length + 20}px`;
    this.draw();
  }

  colourOf(stops, share) {
    const place = Math.max(0, Math.min(1, share)) * (stops.length - 1);
    const index = Math.min(Math.floor(place), stops.length - 2);
    return `rgb(${stops[index].map((from, c) => Math.round(from + (place - index) * (stops[index + 1][c] - from)))})`;
  }

  draw() {
    const {
      canvas,
      rowHeight,
      map: { rows, ramp, share, columnName },
    } = this;
    if (canvas.clientWidth === 0) return;
    const context = freshContext(canvas);
    const widest = (texts) =>
      Math.min(canvas.clientWidth / 4, Math.max(...texts.map((text) => context.measureText(text).width)));
    const [nameWidth, remarkWidth] = [
      widest(rows.map(({ name }) => name)),
      widest(rows.map(({ remark }) => remark ?? "")),
    ];
    this.left = nameWidth + 10;
    const remarkRoom = remarkWidth && remarkWidth + 10;
    this.cellWidth = Math.min(WIDEST_CELL, (canvas.clientWidth - this.left - remarkRoom) / this.columns);
    const edge = (column) => Math.round(this.left + column * this.cellWidth);
    const gap = this.cellWidth >= 8 ? 1 : 0,
      muted = themeColour("muted");
    const stops = ramp.map((name) =>
      themeColour(name)
        .match(/\w\w/g)
        .map((hex) => parseInt(hex, 16)),
    );

    Object.assign(context, { textBaseline: "middle", textAlign: "right" });
    rows.forEach(({ name, values, remark }, row) => {
      values.forEach((value, column) => {
        if (!Number.isFinite(value)) return;
        context.fillStyle = this.colourOf(stops, share(value));
        context.fillRect(edge(column), row * rowHeight, edge(column + 1) - edge(column) - gap, rowHeight - 1);
      });
      context.fillStyle = muted;
      context.fillText(name, nameWidth, (row + 0.5) * rowHeight, nameWidth);
      context.fillText(remark ?? "", edge(this.columns) + remarkRoom, (row + 0.5) * rowHeight);
    });
    context.textAlign = "center";
    const stride = roundWholeStep((context.measureText(columnName(this.columns - 1)).width + 18) / this.cellWidth);
    for (let column = this.map.countsFromOne ? stride - 1 : 0; column < this.columns; column += stride) {
      const label = columnName(column);
      const place = Math.min(edge(column + 0.5), canvas.clientWidth - context.measureText(label).width / 2);
      context.fillText(label, place, rows.length * rowHeight + 11);
    }
  }

  hover(event) {
    const row = this.map.rows[Math.floor(event.offsetY / this.rowHeight)];
    const column = Math.floor((event.offsetX - this.left) / this.cellWidth);
    if (row?.values[column] === undefined) return hideTooltip();
    const [place, value] = this.map.describe(row, column);
    showTooltip(event, element("div.note", place), element("b", value));
  }
}

// The colours, between the names of their two ends.
function rampKey(ramp, low, high, explanation) {
  const bar = styled(element("span.ramp"), {
    background: `linear-gradient(to right, ${ramp.map((name) => `var(--${name})`)})`,
  });
  return element(
    "div.key.note",
    element("span", low),
    bar,
    element("span", high),
    explanation && element("span", `\u00b7 ${explanation}`),
  );
}
