/** A gutter with each line's share of the time. A mark follows its line, until that is edited. */
import { Compartment, RangeSet, StateEffect, StateField, type Text } from '@codemirror/state';
import { type EditorView, gutter, GutterMarker } from '@codemirror/view';
import type { LineHeat } from '../protocol';
import { h } from '../ui/dom';

class HeatMarker extends GutterMarker {
  constructor(readonly heat: LineHeat) {
    super();
  }

  override toDOM(): Node {
    const mark = h('div', { class: 'dlprof-heat', title: this.heat.detail }, this.heat.label);
    mark.style.setProperty('--dlprof-share', String(this.heat.share));
    return mark;
  }
}

const LONGEST_CODE = 200;
const slot = new Compartment();

export function setHeat(view: EditorView, heat: LineHeat[]): void {
  const extension = heat.length > 0 ? heatGutter(heat) : [];
  const isInstalled = slot.get(view.state) !== undefined;
  view.dispatch({
    effects: isInstalled
      ? slot.reconfigure(extension)
      : StateEffect.appendConfig.of(slot.of(extension)),
  });
}

function heatGutter(heat: LineHeat[]) {
  const marks = StateField.define<RangeSet<HeatMarker>>({
    create: ({ doc }) =>
      matching(
        doc,
        heat
          .filter(({ line }) => line >= 1 && line <= doc.lines)
          .map((one) => [doc.line(one.line).from, new HeatMarker(one)]),
      ),
    update(before, { docChanged, changes, newDoc }) {
      const moved: [number, HeatMarker][] = [];
      for (const mark = before.iter(); mark.value; mark.next()) {
        moved.push([changes.mapPos(mark.from, 1), mark.value]);
      }
      return docChanged ? matching(newDoc, moved) : before;
    },
  });
  return [marks, gutter({ class: 'dlprof-gutter', markers: (view) => view.state.field(marks) })];
}

/** The kernel keeps only the start of a long line. */
function ran(text: string, code: string): boolean {
  return [...text.trim()].slice(0, LONGEST_CODE).join('') === code;
}

function matching(doc: Text, marks: [number, HeatMarker][]): RangeSet<HeatMarker> {
  const ranges = marks.flatMap(([position, marker]) => {
    const line = doc.lineAt(position);
    return ran(line.text, marker.heat.code) ? [marker.range(line.from)] : [];
  });
  return RangeSet.of(ranges, true);
}
