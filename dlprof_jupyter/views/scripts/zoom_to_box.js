// Body of a Bokeh tap callback. Zooms to the box under the pointer, or out if there is none or it
// already fills the chart. Arguments: range, boxes.
const { left, right, y } = boxes.data;
const hit = Array.from(left).findIndex(
  (from, index) =>
    from <= cb_obj.x && cb_obj.x <= right[index] && Math.abs(y[index] - cb_obj.y) <= 0.5,
);
const { start, end } = range;
const zoomsIn = hit >= 0 && (left[hit] !== start || right[hit] !== end);
const [from, to] = zoomsIn ? [left[hit], right[hit]] : range.bounds;
range.setv({ start: from, end: to });
