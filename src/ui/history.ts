import type { ExportFormat, ProfileEntry } from '../protocol';
import { button, fill, h, keepingFocus } from './dom';

export interface HistoryActions {
  show(entry: ProfileEntry): void;
  pick(ids: number[]): void;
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
  const opener = h(
    'summary',
    {
      class: 'dlprof-button',
      'aria-label': `Export ${entry.name}`,
      'data-key': `export ${entry.id}`,
    },
    'Export',
  );
  const close = () => {
    menu.open = false;
    opener.focus();
  };
  const choose = (format: ExportFormat) => () => {
    close();
    onExport(entry, format);
  };
  const items = FORMATS.map(([id, title]) => button(title, choose(id), { class: 'dlprof-plain' }));
  const onkeydown = (event: KeyboardEvent) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      menu.open = true;
      const at = items.indexOf(event.target as HTMLButtonElement);
      items.at(at < 0 ? Math.min(step, 0) : (at + step) % items.length)?.focus();
    } else if (event.key === 'Escape') {
      close();
    }
  };
  const onfocusout = ({ relatedTarget }: FocusEvent) => {
    menu.open &&= menu.contains(relatedTarget as Node | null);
  };
  // Safari does not focus a button on a click, so the list itself takes the focus.
  const list = h('div', { tabindex: -1 }, ...items);
  const menu = h('details', { class: 'dlprof-export', onkeydown, onfocusout }, opener, list);
  return menu;
}

/** The kernel's profiles, newest first. */
export class HistoryList {
  readonly node = h('div', { class: 'dlprof-history' });
  private picked: number[] = [];
  private entries: ProfileEntry[] = [];
  private drawn = '';

  constructor(private readonly actions: HistoryActions) {}

  /** `kernel` tells equal lists of two kernels apart. */
  show(entries: ProfileEntry[], picked: number[], kernel: string): void {
    // Redrawing for nothing would discard a name that is being typed.
    const content = JSON.stringify([entries, picked, kernel]);
    if (content !== this.drawn) {
      [this.entries, this.picked, this.drawn] = [entries, picked, content];
      this.redraw();
    }
  }

  private redraw(): void {
    const [a, b] = [...this.picked].sort((first, second) => first - second);
    const compare = button('Compare', () => this.actions.compare(a, b), {
      class: 'dlprof-button dlprof-primary',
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
        this.actions.pick(tick.checked ? [...others, id].slice(-2) : others);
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
