// Numbers as text, axes and their ticks.

const NOT_FINITE = "not finite";

const formatExponent = (value, digits) => Number(value.toPrecision(digits)).toExponential().replace("+", "");

function formatNumber(value, digits = 5) {
  if (!Number.isFinite(value)) return NOT_FINITE;
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e15)) return formatExponent(value, digits);
  return (value + 0).toLocaleString("en-US", { maximumSignificantDigits: digits });
}

function formatCount(value, digits = 3) {
  const size = Math.abs(value);
  if (!(size >= 1e3 && size < 1e15)) return formatNumber(value, digits);
  return value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: digits });
}

// The labels of an axis share a notation.
function formatTicks(values) {
  const isTiny = values.some((value) => value !== 0 && Math.abs(value) < 1e-3);
  return values.map((value) => (isTiny && value !== 0 ? formatExponent(value, 9) : formatCount(value, 9)));
}

const formatWhole = (value) => formatNumber(value, 16);
const formatPercent = (value, digits = 3) =>
  Number.isFinite(value) ? `${formatNumber(100 * value, digits)}%` : NOT_FINITE;
const plural = (count, noun) => `${formatWhole(count)} ${noun}${count === 1 ? "" : "s"}`;

// The two largest units, or with `exact` all that are not zero.
function formatDuration(seconds, exact = false) {
  if (!(seconds >= 60)) return `${formatNumber(seconds, exact ? 6 : 3)}s`;
  const whole = exact ? seconds : Math.round(seconds);
  const hours = Math.floor(whole / 3600);
  const parts = [
    [hours, "h"],
    [Math.floor(whole / 60) % 60, "m"],
    [hours > 0 && !exact ? 0 : whole % 60, "s"],
  ];
  return parts
    .filter(([count]) => count > 0)
    .map(([count, unit]) => formatNumber(count) + unit)
    .join(" ");
}

// The first index of a rising array whose value is at least `value`.
function lowerBound(values, value) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Maps [low, high], widened at both ends by the share `margin`, to the pixels [first, last].
function makeScale([low, high], [first, last], isLog, margin = 0) {
  const [warp, unwarp] = isLog ? [Math.log, Math.exp] : [Number, Number];
  let [start, end] = [warp(low), warp(high)];
  const isFlat = end - start <= 1e-9 * Math.abs(end);
  const extra = isFlat ? (isLog ? 0.5 : Math.abs(end) / 10 || 1) : margin * (end - start);
  [start, end] = [start - extra, end + extra];
  return {
    isLog,
    low: unwarp(start),
    high: unwarp(end),
    pixel: (value) => first + ((warp(value) - start) / (end - start)) * (last - first),
    value: (pixel) => unwarp(start + ((pixel - first) / (last - first)) * (end - start)),
  };
}

function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least * (1 - 1e-9));
}

const roundWholeStep = (least) => Math.max(1, roundStep(least));

function roundTimeStep(least) {
  if (least <= 10) return roundStep(least);
  return [15, 30, 60, 120, 300, 600, 900, 1800].find((step) => step >= least) ?? 3600 * roundWholeStep(least / 3600);
}

function multiples(step, low, high) {
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// Round values on a scale, about `most` at the most.
function ticks({ low, high, isLog }, most, round = roundStep) {
  if (!isLog || high / low < 8) return multiples(round((high - low) / most), low, high);
  const decades = Math.log10(high) - Math.log10(low);
  const factors = decades * 3 <= most + 1 ? [1, 2, 5] : [1];
  const values = multiples(Math.ceil(decades / most), Math.floor(Math.log10(low)), Math.log10(high)).flatMap((power) =>
    factors.map((factor) => round(factor * 10 ** power)),
  );
  return [...new Set(values)].filter((value) => value >= low && value <= high);
}
