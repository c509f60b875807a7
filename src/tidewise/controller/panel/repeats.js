// A double click, or Enter pressed twice or held, counts once. The second would land on whatever the first brought up,
// such as a dialog's button, which no one has read yet.

const DOUBLE_MS = 500;

export function ignoreRepeats() {
  let enteredAt = -Infinity;
  const ignore = (event) => (event.preventDefault(), event.stopPropagation());
  const onclick = (event) => {
    if (event.detail > 1 && event.target.closest("button, a")) ignore(event);
  };
  const onkeydown = (event) => {
    const acts = (event.key === "Enter" && !event.target.closest("textarea")) || (event.key === " " && event.target.closest("button"));
    if (acts && (event.repeat || event.timeStamp - enteredAt < DOUBLE_MS)) ignore(event);
    enteredAt = acts ? event.timeStamp : -Infinity;
  };
  // On a dialog's backdrop, it would take the focus out of the first field.
  addEventListener("mousedown", (event) => event.detail > 1 && event.target.matches("dialog") && ignore(event), true);
  addEventListener("click", onclick, true);
  addEventListener("keydown", onkeydown, true);
  addEventListener("pointerdown", () => (enteredAt = -Infinity), true);
}
