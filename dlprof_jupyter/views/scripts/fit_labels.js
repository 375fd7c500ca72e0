// Body of a Bokeh callback. Writes each visible box's name into `labels`, shortened to the pixels
// that the box has now. Arguments: plot, range, boxes, labels, font, and `bars` or null.
let width;
try {
  width = plot.inner_width;
} catch {
  return; // Not laid out yet.
}
const context = document.createElement('canvas').getContext('2d');
context.font = font;
const measure = (text) => context.measureText(text).width;
const { left, right, y, name, value } = boxes.data;

if (bars) {
  // The longest bar ends where the column of values begins.
  const share = Math.max(0.2, 1 - (Math.max(0, ...value.map(measure)) + 8) / width);
  const low = plot.x_range.start;
  plot.x_range.end = low + (Math.max(0, ...bars.data.right) - low || 1) / share;
}

const { start, end } = range;
const fitted = { x: [], y: [], text: [] };
for (let index = 0; index < left.length; index++) {
  const from = Math.max(left[index], start);
  const room = ((Math.min(right[index], end) - from) * width) / (end - start) - (bars ? 0 : 7);
  const whole = name[index];
  if (room < 8 || (room < 48 && measure(whole) > room)) continue;
  let text = whole;
  // Names differ at both ends, so the middle goes.
  for (let kept = Math.min(whole.length, Math.floor(room / 4)); measure(text) > room; kept--) {
    const head = Math.ceil(kept * 0.6);
    text = whole.slice(0, head) + '…' + whole.slice(whole.length - (kept - head));
  }
  fitted.x.push(from);
  fitted.y.push(y[index]);
  fitted.text.push(text);
}
labels.data = fitted;
