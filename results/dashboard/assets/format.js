// Numbers and names as text.

const blankOr = (format) => (value) => (value == null ? "" : typeof value === "string" ? value : format(value));
const ratio = blankOr((value) => `${value.toFixed(2)}×`);
const micros = blankOr((value) => value.toFixed(value < 100 ? 2 : value < 1000 ? 1 : 0));
const whole = blankOr((value) => Math.round(value).toLocaleString("en"));
const percent = blankOr((value) => `${(100 * value).toFixed(Math.abs(value) < 0.0995 ? 1 : 0)}%`);
const scientific = blankOr((value) => (value ? value.toExponential(1) : "0"));
const signed = blankOr((value) => (value < 0 ? "−" : "+") + percent(Math.abs(value)));
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const shape = (text) => text.replace(/^\d+(x\d+)+/, (sizes) => sizes.replaceAll("x", "×"));
const groupName = (group) => group || "ungrouped";
const moment = (iso) => iso.slice(0, 16).replace("T", " ");
const sentences = (...parts) => parts.filter(Boolean).join(" ");
const facts = (...parts) => parts.filter(Boolean).join(" · ");
const inOrder = new Intl.Collator("en", { numeric: true }).compare;

// The unit that suits a time, and a function that writes smaller times in it, with their points in line.
function unitFor(us) {
  const [unit, size] = us < 1e3 ? ["µs", 1] : us < 1e6 ? ["ms", 1e3] : ["s", 1e6];
  const digits = size === 1 ? 2 : 3, step = 10 ** -digits;
  return { unit, size, write: blankOr((value) => (value / size < step ? `<${step.toFixed(digits)}` : (value / size).toFixed(digits))) };
}

const duration = blankOr((us) => `${micros(us / unitFor(us).size)} ${unitFor(us).unit}`);
