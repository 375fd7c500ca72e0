import type { ExportFormat, ProfileEntry } from '../protocol';
import { button, fill, h, keepingFocus } from './dom';

export interface HistoryActions {
  show(entry: ProfileEntry): void;
  compare(a: number, b: number): void;
  rename(entry: ProfileEntry, name: string): void;
  export(entry: ProfileEntry, format: ExportFormat): void;
  goToCell(cell: string): void;
}

const FORMATS: [ExportFormat, string][] = [
  ['html', 'HTML report'],
  ['profile', 'Saved profile'],
  ['csv', 'CSV tables'],
  ['chrome', 'Chrome trace'],
  ['benchdnn', 'benchdnn batch files'],
];

export function exportMenu(entry: ProfileEntry, onExport: HistoryActions['export']): HTMLElement {
  const menu = h(
    'select',
    {
      class: 'dlprof-export',
      'aria-label': `Export ${entry.name}`,
      'data-key': `export ${entry.id}`,
      onchange: () => {
        onExport(entry, menu.value as ExportFormat);
        menu.selectedIndex = 0;
      },
    },
    h('option', { value: 'none', disabled: true, selected: true }, 'Export'),
    ...FORMATS.map(([value, title]) => h('option', { value }, title)),
  );
  return menu;
}

/** The kernel's profiles, newest first. */
export class HistoryList {
  readonly node = h('div', { class: 'dlprof-history' });
  private picked: number[] = [];
  private entries: ProfileEntry[] = [];

  constructor(private readonly actions: HistoryActions) {}

  show(entries: ProfileEntry[]): void {
    // Redrawing for nothing would discard a name that is being typed.
    if (JSON.stringify(entries) !== JSON.stringify(this.entries)) {
      this.entries = entries;
      this.picked = this.picked.filter((id) => entries.some((entry) => entry.id === id));
      this.redraw();
    }
  }

  private redraw(): void {
    const [a, b] = [...this.picked].sort((first, second) => first - second);
    const compare = button('Compare', () => this.actions.compare(a, b), {
      disabled: b === undefined,
    });
    const hint = h('p', { class: 'dlprof-note' }, 'Tick two; the older one is the reference.');
    const items = [...this.entries].reverse().map((entry) => this.item(entry));
    keepingFocus(this.node, () =>
      fill(this.node, h('div', { class: 'dlprof-row' }, hint, compare), h('ul', {}, ...items)),
    );
  }

  private item(entry: ProfileEntry): HTMLElement {
    const { id, cell } = entry;
    const tick = h('input', {
      type: 'checkbox',
      checked: this.picked.includes(id),
      'aria-label': `Compare ${entry.name}`,
      'data-key': `tick ${id}`,
      onchange: () => {
        const others = this.picked.filter((other) => other !== id);
        this.picked = tick.checked ? [...others, id].slice(-2) : others;
        this.redraw();
      },
    });
    const name = h('input', {
      type: 'text',
      value: entry.name,
      title: 'Type to rename',
      'aria-label': `Name of ${entry.name}`,
      'data-key': `name ${id}`,
      onchange: () => this.actions.rename(entry, name.value),
    });
    const link = (label: string, action: () => void) =>
      button(label, action, { class: 'dlprof-link', 'aria-label': `${label}: ${entry.name}` });
    return h(
      'li',
      {},
      tick,
      name,
      h('p', { class: 'dlprof-note' }, entry.summary),
      h(
        'div',
        { class: 'dlprof-row' },
        link('Show', () => this.actions.show(entry)),
        cell !== null && link('Go to cell', () => this.actions.goToCell(cell)),
        exportMenu(entry, (...choice) => this.actions.export(...choice)),
      ),
    );
  }
}
