// Numbers and times as people read them. What is not known is a dash, never a zero.

const known = (format) => (value) => (value == null ? "–" : format(value));
const figures = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const number = known((value) => {
  const size = Math.abs(value);
  if (size && (size < 1e-4 || size >= 1e9)) return value.toExponential(1);
  return (size < 100 ? figures : whole).format(value);
});
export const ms = known((value) => (value >= 1000 ? `${number(value / 1000)} s` : `${number(value)} ms`));
export const percent = known((share) => `${Math.round(100 * share)}%`);
/** Rounded down, so that 100% means all. */
export const finePercent = known((share) => `${Math.floor(1000 * share + 1e-6) / 10}%`);
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const when = known((seconds) => {
  const date = new Date(1000 * seconds);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString(undefined, { dateStyle: today ? undefined : "medium", timeStyle: "medium", hourCycle: "h23" });
});

export function span(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.round(Math.max(seconds, 0) / size)} ${unit}`;
}
