// Drawing a long series. The work is a pass over its values, and a few strokes for each column of pixels.

// A curve is {xs, ys, first, end}: the points [first, end) are in view. A log scale has no place for ys <= 0.
const floorOf = (isLog) => (isLog ? 0 : -Infinity);

// The least and greatest values, or null. With `trim`, a few far values do not flatten all the others. What is
// usual is judged from points that are evenly spaced on the page.
function valueRange(curves, { isLog = false, trim = false, logX = false } = {}) {
  const SAMPLES = 1000,
    OUTLYING_SHARE = 0.01;
  const floor = floorOf(isLog);
  let [least, greatest, usualLow, usualHigh] = [Infinity, -Infinity, Infinity, -Infinity];
  for (const { ys, first, end } of curves) {
    const [stride, growth] = logX ? [0, (end / (first + 1)) ** (1 / SAMPLES)] : [(end - first) / SAMPLES, 1];
    const sample = [];
    for (let i = first, next = first; i < end; i++) {
      const y = ys[i];
      if (!(y > floor && y < Infinity)) continue;
      if (y < least) least = y;
      if (y > greatest) greatest = y;
      if (i < next) continue;
      sample.push(y);
      next = next * growth + stride + growth - 1;
    }
    if (sample.length === 0) continue;
    const sorted = Float64Array.from(sample).sort();
    const outlying = Math.floor(sorted.length * OUTLYING_SHARE);
    usualLow = Math.min(usualLow, sorted[outlying]);
    usualHigh = Math.max(usualHigh, sorted[sorted.length - 1 - outlying]);
  }
  if (least > greatest) return null;
  if (!trim || usualLow === usualHigh) return [least, greatest];
  const usual = makeScale([usualLow, usualHigh], [0, 1], isLog);
  return [
    usual.value(-1) > least ? usual.value(-0.25) : least,
    usual.value(2) < greatest ? usual.value(1.25) : greatest,
  ];
}

// For each column of pixels that has points: its place, and their first, least, greatest and last value.
function columnsOf({ xs, ys, first, end }, x, y) {
  const floor = floorOf(y.isLog);
  const pixel = (value) => Math.max(-1e5, Math.min(1e5, y.pixel(value))); // a canvas drops lines that go too far
  const columns = [];
  const last = Math.min(end + 1, xs.length); // a point beyond each side carries the line to the edge
  for (let i = Math.max(first - 1, x.isLog ? lowerBound(xs, Number.MIN_VALUE) : 0); i < last; ) {
    const place = x.pixel(xs[i]);
    const limit = x.value(Math.floor(place) + 1);
    let [opening, least, greatest, closing] = [NaN, Infinity, -Infinity, NaN];
    do {
      const value = ys[i];
      if (!(value > floor && value < Infinity)) continue;
      if (least === Infinity) opening = value;
      if (value < least) least = value;
      if (value > greatest) greatest = value;
      closing = value;
    } while (++i < last && xs[i] < limit);
    columns.push(least === Infinity ? null : [place, ...[opening, least, greatest, closing].map(pixel)]);
  }
  return columns;
}

// A null column is a gap. A point with no neighbour, and with `dots` every point, is drawn as a dot.
function strokeColumns(context, columns, dots) {
  const marks = new Path2D();
  context.beginPath();
  columns.forEach((column, i) => {
    if (!column) return;
    const [place, opening, least, greatest, closing] = column;
    if (columns[i - 1]) context.lineTo(place, opening);
    else context.moveTo(place, opening);
    if (Math.abs(least - greatest) > 1) for (const height of [least, greatest, closing]) context.lineTo(place, height);
    if (!dots && (columns[i - 1] || columns[i + 1])) return;
    marks.moveTo(place, opening);
    marks.arc(place, opening, 2.5, 0, 2 * Math.PI);
  });
  context.stroke();
  context.fill(marks);
}

// A cross at `height` in each column where a value is not finite.
function markBroken(context, xs, broken, x, height) {
  const ARM = 3;
  const places = new Set(broken.map((i) => Math.round(x.pixel(xs[i]))));
  context.beginPath();
  for (const place of places) {
    for (const side of [-ARM, ARM]) {
      context.moveTo(place - ARM, height - side);
      context.lineTo(place + ARM, height + side);
    }
  }
  context.stroke();
}
