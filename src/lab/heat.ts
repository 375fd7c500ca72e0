/** Keeps each profiled cell's gutter in step with the kernel's newest profile of it. */
import type { EditorView } from '@codemirror/view';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { LineHeat } from '../protocol';
import { setHeat } from './heat-gutter';
import type { KernelLink } from './link';

export function showHeat(panel: NotebookPanel, link: KernelLink): void {
  const shown = new WeakMap<object, string>();
  const update = () => {
    const newest = new Map(link.state?.profiles.map((entry) => [entry.cell, entry]));
    for (const cell of panel.content.widgets) {
      const entry = newest.get(cell.model.id);
      const key = entry ? `${link.generation}:${entry.id}` : '';
      if (key === (shown.get(cell) ?? '')) {
        continue;
      }
      shown.set(cell, key);
      const heat: LineHeat[] = entry?.heat ?? [];
      // A cell that has never been in view has no editor yet.
      void cell.ready.then(() => {
        const view = (cell.editor as { editor?: EditorView } | null)?.editor;
        if (view && !cell.isDisposed) {
          setHeat(view, heat);
        }
      });
    }
  };
  link.changed.connect(update);
  panel.disposed.connect(() => link.changed.disconnect(update));
}
