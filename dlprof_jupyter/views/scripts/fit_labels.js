// Body of a Bokeh callback. Writes each visible box's name into `labels`, shortened to the pixels
// that the box has now. Arguments: plot, boxes, labels, font.
const { start, end } = plot.x_range;
let width;
try {
  width = plot.inner_width;
} catch {
  return; // Not laid out yet.
}
const perUnit = width / (end - start);
const context = document.createElement('canvas').getContext('2d');
context.font = font;
const measure = (text) => context.measureText(text).width;
const fitted = { x: [], y: [], text: [] };
const { left, right, y, name, beside } = boxes.data;
for (let index = 0; index < left.length; index++) {
  const from = Math.max(left[index], start);
  const taken = beside ? measure(beside[index]) : 0;
  const room = (Math.min(right[index], end) - from) * perUnit - taken - 8;
  if (room < 22) continue;
  const whole = name[index];
  let text = whole;
  // Names differ at both ends, so the middle goes.
  for (let kept = Math.min(whole.length, Math.floor(room / 4)); measure(text) > room; kept--) {
    const head = Math.ceil(kept / 2);
    text = whole.slice(0, head) + '…' + whole.slice(whole.length - (kept - head));
  }
  fitted.x.push(from);
  fitted.y.push(y[index]);
  fitted.text.push(text);
}
labels.data = fitted;
